"""The fast path for plain PyTorch and Fabric."""

import inspect
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_fastpath import loading
from lightning_fastpath.config import Options
from lightning_fastpath.core import members
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.core.precision import Precision, autocast, autocast_dtype, parse_precision
from lightning_fastpath.core.refusal import refuse
from lightning_fastpath.core.versions import mention_if_untried
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.report import Report

if not loading.obstacle():
    from lightning_fastpath._compat.dispatch import tree_map_only
    from lightning_fastpath.partition.paths import Paths
    from lightning_fastpath.session import Loop, Session, check

__all__ = ["accelerate", "report"]

M = TypeVar("M", bound=nn.Module)

_accelerated: weakref.WeakValueDictionary[int, "_Accelerated"] = weakref.WeakValueDictionary()


def accelerate(module: M, *, precision: str | int | None = None, **options: Any) -> M:
    """Speed up, in place, the calls of ``module`` and of its methods that ``regions`` names. Returns ``module``.

    ``precision`` takes Lightning's names. Without it, each call runs under the caller's autocast.
    The other options are FastPath's, less ``optimizer`` and ``throughput``.
    """
    if "optimizer" in options:
        raise ConfigError("`accelerate` does not see the optimizer. Give the optimizer `fused=True` instead.")
    parsed = loading.parse_options(options, ["precision"])
    chosen = Precision(None, None) if precision is None else parse_precision(precision)
    if obstacle := loading.obstacle():
        refuse(obstacle, parsed.is_strict)
        return _in_eager(module, parsed, chosen)
    mention_if_untried("torch", torch.__version__)
    if id(module) in _accelerated:
        raise ConfigError("This module is accelerated already. Accelerate a copy of it to use other options.")
    paths, methods = Paths(module), ["forward"] if members.has_forward(module) else []
    for rule in parsed.regions or ():
        methods += [call.method for call in paths.resolve(rule.pattern, "regions") if not call.module_path]
    if not methods or not members.has_parameters(module):
        raise ConfigError(f"{type(module).__name__} has no `forward` or no parameters. Accelerate the parts that do.")
    check(module, parsed, _device(module))
    if chosen.weights:
        module.to(chosen.weights)
    _accelerated[id(module)] = _Accelerated(module, parsed, chosen, list(dict.fromkeys(methods)))
    return module


def report(module: nn.Module) -> Report:
    """What ``accelerate`` has applied to ``module`` so far."""
    if obstacle := loading.obstacle():
        return Report(skipped=(obstacle.decision("", "everything"),))
    if id(module) not in _accelerated:
        raise ConfigError("This module has not been given to `accelerate`. Copies of one that has are plain modules.")
    return _accelerated[id(module)].session.report()


def _in_eager(module: M, options: Options, precision: Precision) -> M:
    """``precision`` changes the results, so it applies even where nothing else can."""
    from lightning_utilities import apply_to_collection

    def call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if precision.weights:
            args, kwargs = apply_to_collection((args, kwargs), Tensor, partial(_converted, precision.weights))
        with torch.autocast(_device(module).type, precision.autocast) if precision.autocast else nullcontext():
            return method(*args, **kwargs)

    if precision.weights:
        module.to(precision.weights)
    for name in {"forward", *(rule.pattern for rule in options.regions or ())}:
        if (precision.weights or precision.autocast) and inspect.ismethod(method := getattr(module, name, None)):
            vars(module)[name] = Interceptor(module, name, partial(call, method))
    return module


class _Accelerated:
    """Treats each call of an entry point as a step. The module's interceptors keep it alive."""

    def __init__(self, module: nn.Module, options: Options, precision: Precision, methods: list[str]) -> None:
        self._module, self._precision, self._device = module, precision, _device(module)
        self._options, self._methods = options, methods
        self.session = self._new_session(self._device)
        self._interceptors = {name: Interceptor(module, name, partial(self._call, name)) for name in methods}
        vars(module).update(self._interceptors)

    def _new_session(self, device: torch.device) -> "Session":
        loop = Loop(entry_points=self._methods, plan_folder=Path(), closes=False)  # nothing tells when the loop ends
        return Session(self._module, self._options, device, loop)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if (device := _device(self._module)) != self._device:
            self._device, self.session = device, self._new_session(device)
        if self._precision.weights:
            args, kwargs = tree_map_only(Tensor, partial(_converted, self._precision.weights), (args, kwargs))
        with (
            swapped([interceptor.lifted() for interceptor in self._interceptors.values()]),
            autocast(device.type, self._precision.autocast or autocast_dtype(device.type)),
            self.session.step(),
        ):
            return getattr(self._module, name)(*args, **kwargs)


def _converted(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _device(module: nn.Module) -> torch.device:
    return next(members.parameters(module)).device
