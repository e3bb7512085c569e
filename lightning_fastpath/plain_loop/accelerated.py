"""Takes over some methods of a module for good."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.dispatch import tree_map_only
from lightning_fastpath.core import members
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.core.precision import Precision, autocast, autocast_dtype, converted
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.core.versions import mention_if_untried
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.partition.paths import Paths
from lightning_fastpath.plain_loop.run import Run, Wishes
from lightning_fastpath.report import Report
from lightning_fastpath.session import check

_STEP = "training_step"  # of a LightningModule. It stays ordinary Python, and the calls that it makes are the regions
_accelerated: weakref.WeakValueDictionary[int, "Accelerated"] = weakref.WeakValueDictionary()


def take_over(module: nn.Module, precision: Precision, wishes: Wishes) -> "Accelerated":
    mention_if_untried("torch", torch.__version__)
    if of(module):
        raise ConfigError("This module is accelerated already. Accelerate a copy of it to use other options.")
    paths, options = Paths(module), wishes.options
    methods = [name for name in ("forward", _STEP) if _has_own(module, name)]
    for rule in options.regions or ():
        methods += [call.method for call in paths.resolve(rule.pattern, "regions") if not call.module_path]
    if not methods or not members.has_parameters(module):
        raise ConfigError(f"{type(module).__name__} has no `forward` or no parameters. Accelerate the parts that do.")
    may_move = torch.cuda.is_available()
    check(module, options, torch.device("cuda") if may_move else members.device_of(module))
    if precision.weights:
        module.to(precision.weights)
    found = _accelerated[id(module)] = Accelerated(module, list(dict.fromkeys(methods)), precision, wishes)
    return found


def of(module: nn.Module) -> "Accelerated | None":
    return _accelerated.get(id(module))


def _has_own(module: nn.Module, name: str) -> bool:
    """Not the placeholder of torch's or Lightning's base class."""
    owner = next((cls for cls in type(module).__mro__ if name in vars(cls)), nn.Module)
    return owner is not nn.Module and not owner.__module__.endswith(("lightning.core.module", "pytorch.core.module"))


class Accelerated:
    """Each call of one of the methods is a step of the session. The module's interceptors keep this alive."""

    def __init__(self, module: nn.Module, methods: Sequence[str], precision: Precision, wishes: Wishes) -> None:
        self._module, self._precision, self._wishes = module, precision, wishes
        self._entry_points = [name for name in methods if name != _STEP]
        self._run: Run | None = None  # from the first call, by when the device and the ranks are known
        call = torch.compiler.disable(self._call)  # the user may compile code around the module
        self._interceptors = {name: Interceptor(module, name, partial(call, name)) for name in methods}
        vars(module).update(self._interceptors)

    @property
    def warmed_up(self) -> bool:
        return self._run is not None and self._run.session.warmed_up

    def report(self) -> Report:
        return self._run.report() if self._run else Report(skipped=(Code.NO_STEP().decision("", "regions"),))

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        run = self._run_on(device := members.device_of(self._module))
        run.note_call(args, kwargs)
        if self._precision.weights:
            args, kwargs = tree_map_only(Tensor, partial(converted, self._precision.weights), (args, kwargs))
        with (
            swapped([interceptor.lifted() for interceptor in self._interceptors.values()]),
            autocast(device.type, self._precision.autocast or autocast_dtype(device.type)),
            run.session.step(),
        ):
            return getattr(self._module, name)(*args, **kwargs)

    def _run_on(self, device: torch.device) -> Run:
        if self._run is None or self._run.device != device:
            if self._run:
                self._run.close()
            else:
                check(self._module, self._wishes.options, device)
            self._run = Run(self._module, device, self._entry_points, self._wishes)
        return self._run
