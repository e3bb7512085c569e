"""The fast path for plain PyTorch, Fabric and the Hugging Face Trainer."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_fastpath import loading
from lightning_fastpath._compat.fabric import unwrapped
from lightning_fastpath.config import Options, parse_choice
from lightning_fastpath.core import members
from lightning_fastpath.core.patching import Interceptor
from lightning_fastpath.core.precision import Precision, converted, parse_precision
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.core.refusal import refuse
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.option_text import is_enabled
from lightning_fastpath.report import Report

if not loading.obstacle():
    from lightning_fastpath.plain_loop import accelerated
    from lightning_fastpath.plain_loop.run import Wishes

__all__ = ["accelerate", "report"]

M = TypeVar("M", bound=nn.Module)

_switched_off: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def accelerate(
    module: M,
    *,
    precision: str | int | None = None,
    throughput: bool | Callable[[dict[str, float], int], object] = True,
    **options: Any,
) -> M:
    """Speed up, in place, the calls of ``module`` and of its methods that ``regions`` names. Returns ``module``.

    ``precision`` takes Lightning's names. Without it, each call runs under the caller's autocast.
    ``throughput`` may be a function, which gets each step's scalars and its number. The other options are FastPath's.
    """
    if isinstance(options.get("optimizer"), torch.optim.Optimizer):
        raise ConfigError("`accelerate` finds the optimizer by itself. Leave `optimizer` out, or make it False.")
    parsed, inner = loading.parse_options(options, ["precision", "throughput"]), unwrapped(module)
    chosen = Precision(None, None) if precision is None else parse_precision(precision)
    log = throughput if callable(throughput) else None
    if log is None:
        parse_choice("throughput", throughput, (True, False))
    if not is_enabled(parsed):
        _switched_off[id(inner)] = inner
        _in_eager(inner, parsed, chosen)
    elif obstacle := loading.obstacle():
        refuse(obstacle, parsed.is_strict)
        _in_eager(inner, parsed, chosen)
    else:
        accelerated.take_over(inner, chosen, Wishes(parsed, log, is_on_all_ranks=parsed.optimizer in ("torch", "apex")))
    return module


def report(module: nn.Module) -> Report:
    """What ``accelerate`` has applied to ``module`` so far."""
    inner = unwrapped(module)
    if obstacle := loading.obstacle():
        return Report.of_nothing(obstacle)
    if found := accelerated.of(inner):
        return found.report()
    if id(inner) in _switched_off:
        return Report.of_nothing(Code.SWITCHED_OFF())
    raise ConfigError("This module has not been given to `accelerate`. Copies of one that has are plain modules.")


def _in_eager(module: nn.Module, options: Options, precision: Precision) -> None:
    """``precision`` changes the results, so it applies even where nothing else can."""
    from lightning_utilities import apply_to_collection

    def call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if precision.weights:
            args, kwargs = apply_to_collection((args, kwargs), Tensor, partial(converted, precision.weights))
        device_type = members.device_of(module).type
        with torch.autocast(device_type, precision.autocast) if precision.autocast else nullcontext():
            return method(*args, **kwargs)

    if precision.weights:
        module.to(precision.weights)
    for name in {"forward", *(rule.pattern for rule in options.regions or ())}:
        if (precision.weights or precision.autocast) and inspect.ismethod(method := getattr(module, name, None)):
            vars(module)[name] = Interceptor(module, name, partial(call, method))
