"""Inductor, set to give eager's results."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from lightning_fastpath._compat import aot_cache, inductor
from lightning_fastpath.backends.compiled import Compiled
from lightning_fastpath.backends.traced import runnable
from lightning_fastpath.core.observer import ObserverMode
from lightning_fastpath.core.shapes import example, has_static_shape
from lightning_fastpath.errors import ConfigError, nearest

_LIBRARY = re.compile(r"attention|convolution|mm\b|empty|zero|clone|copy")  # and what its autotuner calls
_BATCHED_MATMULS = (torch.bmm, torch.baddbmm, torch.matmul, torch.einsum, operator.matmul, "bmm", "matmul")
_ALIGNED, _WORTH_PADDING = 8, 1 << 20
DEFAULTS = {
    "fallback_random": True,  # dropout draws eager's masks
    "comprehensive_padding": False,  # a mask is drawn in memory order, which padded strides would shift
    "layout_optimization": False,  # the channels-last rewrite decides the layout
    "triton.autotune_pointwise": False,  # it lengthens the warm-up, for no gain that could be measured
}

Taker = Callable[[torch.fx.GraphModule, Mapping[str, Any], aot_cache.Miss], bool]
_taker: ContextVar[Taker | None] = ContextVar("fastpath_taker", default=None)


class NowCached(BaseException):
    """From a taker that has had the graph cached meanwhile. The compiler would catch an Exception."""


def create(options: Mapping[str, Any]) -> Callable[..., Any]:
    """``options`` are Inductor's own, and may hold a torch.compile ``mode``."""
    settings = dict(options)
    mode = settings.pop("mode", "default")
    modes = inductor.modes()
    if mode not in modes:
        raise ConfigError(f"`backend_options` has the unknown mode {mode!r}. {nearest(mode, modes)}")
    known = inductor.option_names()
    for key in settings:
        if key not in known:
            raise ConfigError(f"`backend_options` has {key!r}, which Inductor does not know. {nearest(key, known)}")
    # Inductor's own CUDA graphs cannot run inside a region's.
    return partial(_compile, {**DEFAULTS, **modes[mode], **settings, "triton.cudagraphs": False})


@contextmanager
def handing_over(take: Taker) -> Iterator[None]:
    """Meanwhile a graph that is not in the cache is offered to ``take``. One that it takes runs as it was traced."""
    token = _taker.set(take)
    try:
        yield
    finally:
        _taker.reset(token)


def _compile(settings: dict[str, Any], graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
    if not example_inputs and not graph.graph.output_node().all_input_nodes:  # as before an early graph break
        return graph.forward
    padding = {"force_shape_pad": True} if has_unaligned_batched_matmuls(graph, "cuda") else {}
    options, take = {**padding, **settings}, _taker.get()
    try:
        with aot_cache.offering_misses(partial(take, graph, options)) if take else nullcontext():
            compiled = inductor.compile_graph(graph, example_inputs, options)
    except aot_cache.Taken:
        return runnable(graph).forward
    except NowCached:
        compiled = inductor.compile_graph(graph, example_inputs, options)
    probes = [_Fallbacks()]

    def run(*args: Any) -> Any:
        if not probes:
            return compiled(*args)
        with probes.pop():
            return compiled(*args)

    return Compiled(run, probes[0].names)


def has_unaligned_batched_matmuls(module: torch.fx.GraphModule, device_type: str) -> bool:
    """As attention that is written out has over 65 tokens. cuBLAS runs them on kernels for much older cards.

    Left to itself, Inductor pads only matmuls that are limited by arithmetic.
    """
    for node in module.graph.nodes:
        value = example(node) if node.target in _BATCHED_MATMULS else None
        if value is not None and value.device.type == device_type and has_static_shape(value):
            is_large_batch = value.dim() > 2 and value.itemsize == 2 and value.numel() >= _WORTH_PADDING
            if is_large_batch and value.shape[-1] % _ALIGNED and value.shape[-1] > 4 * _ALIGNED:
                return True
    return False


class _Fallbacks(ObserverMode):
    """Notes the operators for which Inductor makes no code. Only a run shows them if the code came from the cache."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        # Random operators and attention are meant to be eager's.
        is_missing = inductor.has_no_lowering(op) and op.namespace == "aten" and not op.is_view
        if is_missing and torch.Tag.nondeterministic_seeded not in op.tags and not _LIBRARY.search(op.name()):
            self.names.add(op.overloadpacket.__name__)
