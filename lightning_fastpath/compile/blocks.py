"""Compiles blocks one by one. Blocks of one class and shape share their compiled code."""

import itertools
import logging
import os
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

from lightning_fastpath import __version__
from lightning_fastpath._compat.dispatch import tree_map_only
from lightning_fastpath.backends import GraphCompiler
from lightning_fastpath.backends.compiled import Compiled
from lightning_fastpath.backends.traced import has_checkpoint, runnable
from lightning_fastpath.compile.verified_graphs import UnverifiedGraph, VerifiedGraphs
from lightning_fastpath.core.patching import Swap, swapped
from lightning_fastpath.core.precision import autocast, autocast_dtype
from lightning_fastpath.errors import summarize
from lightning_fastpath.rewrites.protocol import Deferred, GraphPass, count, resolve

COMPILED_BLOCKS = "compiled_blocks"
MAX_COMPILES = {False: 64, True: 16}  # for each class of block, by whether shapes are dynamic
_PLAIN = frozenset({torch.Tensor, type(None), bool, int, float, str})
_serial_numbers = itertools.count()
_warn = warnings.warn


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


def _warn_unless_traced(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
    """Dynamo's own setting for this makes torch 2.11 log a traceback for each compile."""
    if not torch.compiler.is_dynamo_compiling():
        _warn(message, category, stacklevel + 1, *args, **kwargs)


def _once_only_loggers() -> set[Callable[..., Any]]:
    """Cached methods that libraries add to all loggers, such as ``warning_once``."""
    return {method for method in vars(logging.Logger).values() if hasattr(method, "cache_info")}


class BlockCompiler:
    def __init__(
        self, compiler: GraphCompiler, passes: Sequence[GraphPass], dynamic: bool, may_branch: bool, fullgraph: bool
    ) -> None:
        """With ``whole``, a block that cannot be traced in one piece is an error."""
        self._compiler, self._passes, self._dynamic, self.fullgraph = compiler, passes, dynamic, fullgraph
        self._sees_every_path = watched = fullgraph or not may_branch
        # A warning would cut its block in two. Where every path has been watched, eager has issued it already.
        self._quiet: list[Swap] = [(vars(warnings), "warn", _warn_unless_traced)] if watched else []
        self._unlogged = torch._dynamo.config.ignore_logging_functions | (_once_only_loggers() if watched else set())
        self._compiled: dict[tuple[type, str], Callable[..., Any]] = {}
        self._graph_runs = self._compiles = 0
        self._fixes_floats = True  # symbolic ones make Dynamo trace most blocks twice, so they wait for a sign of need
        self._ledger = VerifiedGraphs()

    @contextmanager
    def settings(self, ledger: VerifiedGraphs) -> Iterator[None]:
        self._ledger = ledger
        with (
            swapped(self._quiet),
            torch._dynamo.config.patch(
                recompile_limit=MAX_COMPILES[self._dynamic],
                specialize_float=self._fixes_floats,
                ignore_logging_functions=self._unlogged,
                optimize_ddp=False,
                skip_fsdp_guards=False,  # blocks share code, so it has to be told apart by their weights
            ),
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
            if not _PLAIN.issuperset(map(type, (*args, *kwargs.values()))):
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
            self._compiled[cls, name] = torch.compile(
                entry, backend=self._backend, dynamic=self._dynamic, fullgraph=self.fullgraph
            )
        return self._compiled[cls, name]

    def _backend(self, graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        _LazyGraphModule.force_recompile(graph)
        as_traced = (runnable(graph) if has_checkpoint(graph) else graph).forward
        serial_number = next(_serial_numbers)
        breaks = _break_after(graph)
        try:
            counts = sum((graph_pass(graph) for graph_pass in self._passes), Counter[str]())
            compiled = self._compiler(graph, example_inputs)
        except Exception as error:
            if self._ledger.on_trial or _is_for_dynamo(error):
                raise
            compiled = partial(_fail, summarize(error))  # in the trial that will follow
        self._compiles += 1
        if self._dynamic and (not self._ledger.on_trial or self._compiles > MAX_COMPILES[True] // 2):
            self._fixes_floats = torch._dynamo.config.specialize_float = False

        def run(*args: Any) -> Any:
            if not self._ledger.covers(serial_number):
                if self.fullgraph:
                    raise UnverifiedGraph("it takes a path that no trial has covered")
                self._ledger.met_untried = True
                return as_traced(*args)
            self._graph_runs += 1
            self._ledger.last_piece = serial_number
            result = compiled(*args)
            count(counts)
            if not self._sees_every_path and len(result) > 1:
                self._ledger.watch_results(serial_number, result)
            if self._ledger.on_trial:
                self._ledger.left_to_eager |= breaks | (
                    compiled.left_to_eager if isinstance(compiled, Compiled) else set()
                )
            return result

        return run


def _break_after(graph: fx.GraphModule) -> set[str]:
    """The line that Dynamo could not trace, if this graph ends at one."""
    reason: Any = getattr(graph, "compile_subgraph_reason", None)
    frames = (
        reason.user_stack[-1:] if reason is not None and reason.graph_break and "disable" not in reason.reason else []
    )
    return {
        f"line {frame.lineno} of {os.path.basename(frame.filename)}" for frame in frames if frame.filename != __file__
    }


def _is_for_dynamo(error: Exception) -> bool:
    """Some exceptions only ask Dynamo to trace again, or to break the graph."""
    known = torch._dynamo.exc
    return isinstance(error, (known.RestartAnalysis, known.SkipFrame, *known.exceptions_allowed_to_be_fallback))


def _fail(cause: str, *_: Any) -> Any:
    raise RuntimeError(cause)
