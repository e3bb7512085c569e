"""Compiles blocks one by one. Blocks of one class and shape share their compiled code."""

import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._functorch.config
from torch import fx, nn
from torch.utils._pytree import tree_map_only

from lightning_fastpath import __version__
from lightning_fastpath.backends import GraphCompiler
from lightning_fastpath.precision import autocast, autocast_dtype
from lightning_fastpath.rewrites.protocol import Deferred, GraphPass, count, resolve

COMPILED_BLOCKS = "compiled_blocks"
MAX_COMPILES = {False: 64, True: 16}  # for each class of block, by whether shapes are dynamic


def _in_precision(
    function: Callable[..., Any], module: nn.Module, device_type: str, dtype: torch.dtype | None, args: Any, kwargs: Any
) -> Any:
    # Autocast is entered inside the compiled code, so that no backend can overlook it or apply it to the backward.
    if dtype is None:
        return function(module, *args, **kwargs)
    with torch.autocast(device_type, dtype=dtype, cache_enabled=False):
        return function(module, *args, **kwargs)


def has_own_method(module: nn.Module, name: str) -> bool:
    """Whether the method is the class's, and not something patched onto this instance."""
    patched = vars(module).get(name)
    return patched is None or patched == types.MethodType(getattr(type(module), name), module)


class BlockCompiler:
    def __init__(self, compiler: GraphCompiler, passes: Sequence[GraphPass], dynamic: bool) -> None:
        self._compiler, self._passes, self._dynamic = compiler, passes, dynamic
        self._compiled: dict[tuple[type, str], Callable[..., Any]] = {}
        self._graph_runs = 0

    @contextmanager
    def settings(self) -> Iterator[None]:
        with (
            torch._dynamo.config.patch(recompile_limit=MAX_COMPILES[self._dynamic], optimize_ddp=False),
            torch._functorch.config.patch(
                backward_pass_autocast="off",
                force_non_lazy_backward_lowering=True,
                graphsafe_rng_functionalization=False,  # it would seed its generators from the user's
            ),
            # Torch's caches know our ops by name only.
            torch.compiler.config.patch(cache_key_tag=f"{torch.compiler.config.cache_key_tag}fastpath{__version__}"),  # type: ignore[attr-defined]
        ):
            yield

    def stand_in(self, module: nn.Module, name: str, device_type: str) -> Callable[..., Any]:
        function, compiled = getattr(type(module), name), self._compiled_for(type(module), name)

        def block(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # a block that another block calls
                return function(module, *args, **kwargs)
            args, kwargs = tree_map_only(Deferred, resolve, (args, kwargs))
            dtype, runs = autocast_dtype(device_type), self._graph_runs
            with autocast(device_type, None):
                result = compiled(function, module, device_type, dtype, args, kwargs)
            count({COMPILED_BLOCKS: int(self._graph_runs > runs)})
            return result

        return block

    def _compiled_for(self, cls: type, name: str) -> Callable[..., Any]:
        if (cls, name) not in self._compiled:
            # Dynamo keeps its cache, and counts its limit, on the code object. Each class gets its own.
            code = _in_precision.__code__.replace(co_name=f"{cls.__name__}_{name}")
            entry = types.FunctionType(code, globals())
            self._compiled[cls, name] = torch.compile(entry, backend=self._backend, dynamic=self._dynamic)
        return self._compiled[cls, name]

    def _backend(self, graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        counts = sum((graph_pass(graph) for graph_pass in self._passes), Counter[str]())
        compiled = self._compiler(graph, example_inputs)

        def run(*args: Any) -> Any:
            self._graph_runs += 1
            count(counts)
            return compiled(*args)

        return run
