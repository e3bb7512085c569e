"""AOTAutograd's cache of compiled graphs, which one process can fill for another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from lightning_fastpath._compat.inductor import cache_folder

_OTHER_SIZES = "autograd_cache_guard_miss"


class Miss(NamedTuple):
    key: str | None  # None for a kind of graph that is never cached
    inputs: Sequence[Any]  # fake
    static_inputs: Sequence[int]
    is_damaged: bool  # the cache has code for these very sizes, and cannot load it


class Taken(BaseException):
    """Not an Exception, which the compiler would report as a failure of its own."""


@contextmanager
def offering_misses(take: Callable[[Miss], bool]) -> Iterator[None]:
    """Where Inductor would begin to compile a graph, it raises Taken if ``take`` says so."""
    from torch._dynamo.utils import counters
    from torch._functorch import aot_autograd
    from torch._functorch._aot_autograd import autograd_cache

    key, make_key, begin = None, autograd_cache.autograd_cache_key, aot_autograd.create_aot_state
    other_sizes = counters["aot_autograd"][_OTHER_SIZES]

    def noting_key(*args: Any, **kwargs: Any) -> Any:  # torch forgets it if the entry cannot be loaded
        nonlocal key
        key, explanation = make_key(*args, **kwargs)
        return key, explanation

    def offering(stack: Any, function: Any, inputs: Any, descriptions: Any, config: Any, *more: Any) -> Any:
        is_filed = key is not None and Path(cache_folder(), "aotautograd", key).exists()
        is_damaged = is_filed and counters["aot_autograd"][_OTHER_SIZES] == other_sizes
        if take(Miss(key, list(inputs), list(config.static_input_indices or ()), is_damaged)):
            raise Taken
        aot_autograd.create_aot_state = begin  # the compile may start others of its own
        return begin(stack, function, inputs, descriptions, config, *more)

    with (
        patch.object(autograd_cache, "autograd_cache_key", noting_key),
        patch.object(aot_autograd, "create_aot_state", offering),
    ):
        yield


@contextmanager
def caching_as(key: str, static_inputs: Sequence[int]) -> Iterator[Any]:
    """For a graph that Dynamo has traced in another process. Gives the fake mode to make its inputs in."""
    from torch._functorch import aot_autograd, config
    from torch._functorch._aot_autograd import autograd_cache
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv())
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        config.patch(strict_autograd_cache=True),
        patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: (key, [])),
        patch.object(aot_autograd, "_try_get_metadata_from_dynamo", lambda *_: (None, list(static_inputs))),
    ):
        yield mode


def new_size(mode: Any, like: Any, hint: int) -> torch.SymInt:
    """``like`` is another process's symbol. That of a size is positive, and that of an ``int`` argument need not be."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    create = mode.shape_env.create_symbol if like.is_positive else mode.shape_env.create_unspecified_symbol
    symbol = create(hint, LocalSource(str(like)), DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=hint)


def evaluate(expression: Any, sizes: dict[Any, torch.SymInt]) -> Any:
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, sizes, expression)


def saved_settings() -> list[bytes]:
    """Inductor's and AOTAutograd's."""
    return [each.save_config() for each in _configs()]


def load_settings(saved: Sequence[bytes]) -> None:
    for config, settings in zip(_configs(), saved, strict=True):
        config.load_config(settings)


def _configs() -> list[Any]:
    from torch._functorch import config as aot_autograd
    from torch._inductor import config as inductor

    return [inductor, aot_autograd]


def operator_name(value: object) -> str | None:
    """Its path beneath ``torch.ops``, if it is an operator. Pickle cannot find those."""
    if isinstance(value, torch._ops.HigherOrderOperator):
        return f"higher_order.{value.name()}"
    return str(value) if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


# Each with a getter and a setter in `torch._C`. They choose kernels while a graph is traced or lowered.
_SWITCHES = {
    **{f"{name}_sdp_enabled": f"sdp_use_{name}" for name in ("flash", "math", "mem_efficient", "cudnn")},
    **{name: name for name in ("sdp_priority_order", "cudnn_enabled", "cudnn_deterministic", "mkldnn_enabled")},
}


def kernel_switches() -> list[Any]:
    return [getattr(torch._C, f"_get_{name}")() for name in _SWITCHES]


def set_kernel_switches(values: Sequence[Any]) -> None:
    for name, value in zip(_SWITCHES.values(), values, strict=True):
        getattr(torch._C, f"_set_{name}")(value)


def has_checkpoint_policy(module: torch.fx.GraphModule) -> bool:
    """Whether it is the body of a selective checkpoint."""
    return "_checkpoint_context_fn" in module.meta
