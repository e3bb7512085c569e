"""Traces blocks with Dynamo, one by one. Blocks of one class and shape share their compiled code."""

import logging
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from lightning_fastpath._compat import dynamo
from lightning_fastpath._compat.dispatch import tree_leaves, tree_map_only
from lightning_fastpath.compile.subgraphs import CompiledSubgraph, Subgraph
from lightning_fastpath.compile.verified_graphs import UnverifiedGraph, VerifiedGraphs
from lightning_fastpath.core.log import demoting, log_swallowed
from lightning_fastpath.core.patching import Swap, swapped
from lightning_fastpath.core.precision import autocast, autocast_dtype
from lightning_fastpath.core.versions import source_digest
from lightning_fastpath.errors import original
from lightning_fastpath.rewrites.protocol import Deferred, count, resolve

COMPILED_BLOCKS = "compiled_blocks"
MAX_COMPILES = {False: 64, True: 16}  # for each class of block, by whether shapes are dynamic
_PLAIN = frozenset({torch.Tensor, type(None), bool, int, float, str})
AOT_AUTOGRAD = {
    "backward_pass_autocast": "off",
    "force_non_lazy_backward_lowering": True,
    "graphsafe_rng_functionalization": False,  # it would seed its generators from the user's
}
_warn = warnings.warn
# Lightning may wrap these to empty autocast's cache, which breaks the graph. In a region that cache is off.
_GRAD_MODES: list[Swap] = [(vars(torch), name, getattr(torch.autograd, name)) for name in ("no_grad", "inference_mode")]
_budget: ContextVar["TracingBudget | None"] = ContextVar("fastpath_tracing_budget", default=None)


@dataclass
class TracingBudget:
    """Once a block has been traced too late, the rest of the pass runs in eager. The next pass finds that block done.

    The pass is not stopped, since a ``forward`` may have changed something that it puts back at its end.
    """

    is_late: Callable[[], bool]
    is_spent: bool = False
    has_skipped: bool = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _budget.set(self)
        try:
            yield
        finally:
            _budget.reset(token)


def _in_precision(
    function: Callable[..., Any], module: nn.Module, device_type: str, dtype: torch.dtype | None, args: Any, kwargs: Any
) -> Any:
    # Autocast is entered inside the compiled code, so that no backend can overlook it or apply it to the backward.
    if dtype is None:
        return function(module, *args, **kwargs)
    with torch.autocast(device_type, dtype=dtype, cache_enabled=False):
        return function(module, *args, **kwargs)


def _resolved(argument: Any) -> Any:
    """No copy where none is needed, since the block may fill a list or dict for its caller."""
    is_deferred = any(isinstance(leaf, Deferred) for leaf in tree_leaves(argument))
    return tree_map_only(Deferred, resolve, argument) if is_deferred else argument


def _warn_unless_traced(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _warn(message, category, stacklevel + 1, *args, **kwargs)


def _once_only_loggers() -> set[Callable[..., Any]]:
    """Cached methods that libraries add to all loggers, such as ``warning_once``."""
    return {method for method in vars(logging.Logger).values() if hasattr(method, "cache_info")}


class BlockCompiler:
    def __init__(
        self, compile_one: Callable[[Subgraph], CompiledSubgraph], dynamic: bool, may_branch: bool, fullgraph: bool
    ) -> None:
        """With ``fullgraph``, a graph break is an error."""
        self._compile_one, self._dynamic, self.fullgraph = compile_one, dynamic, fullgraph
        self._sees_every_path = analysed = fullgraph or not may_branch
        # A warning would cut its block in two. Where every path has been analysed, eager has issued it already.
        self._quiet: list[Swap] = [(vars(warnings), "warn", _warn_unless_traced)] if analysed else []
        self._unlogged = dynamo.ignored_logging_functions() | (_once_only_loggers() if analysed else set())
        self._compiled: dict[tuple[type, str], Callable[..., Any]] = {}
        self._patches: dict[tuple[bool, str], list[AbstractContextManager[Any]]] = {}
        self._graph_runs = self._compiles = 0
        self._fixes_floats = True  # symbolic ones make Dynamo trace most blocks twice, so they wait for a sign of need
        self._verified = VerifiedGraphs()  # of the program that is running

    @contextmanager
    def settings(self, verified: VerifiedGraphs) -> Iterator[None]:
        self._verified = verified
        if (key := (self._fixes_floats, torch.compiler.config.cache_key_tag)) not in self._patches:
            self._patches[key] = self._make_patches(*key)
        with swapped([*self._quiet, *_GRAD_MODES]), demoting(dynamo.GRAPH_BREAK_LOGGER), ExitStack() as stack:
            for patch in self._patches[key]:
                stack.enter_context(patch)
            yield

    def _make_patches(self, fixes_floats: bool, users_tag: str) -> list[AbstractContextManager[Any]]:
        settings = {
            "recompile_limit": MAX_COMPILES[self._dynamic],
            "specialize_float": fixes_floats,
            "ignore_logging_functions": self._unlogged,
            "optimize_ddp": False,
            "allow_rnn": True,  # or Dynamo gives up all code that names one. Their own calls are stepped over
            "rewrite_assert_with_torch_assert": False,  # on a GPU that one cannot be caught, and ends the process
            "skip_fsdp_guards": False,  # blocks share code, so it has to be told apart by their weights
            "skip_nnmodule_hook_guards": False,  # and by their hooks
            "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # what a checkpoint stores a second time is dropped
        }
        tag = f"{users_tag}fastpath{source_digest('kernels')}"  # torch's caches know our ops by name only
        patches = [*dynamo.patches(settings, AOT_AUTOGRAD), torch.compiler.config.patch(cache_key_tag=tag)]  # type: ignore[attr-defined]
        if not self._sees_every_path:  # eager may not have logged it yet, and once is all that these ask for
            patches.append(dynamo.logging_while_tracing(_once_only_loggers()))
        return patches

    def stand_in(self, module: nn.Module, name: str, device_type: str) -> Callable[..., Any]:
        """What to call in place of the module's method. Its first call traces and compiles."""
        function, compiled = getattr(type(module), name), self._compiled_for(type(module), name)

        def block(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # a block that another block calls
                return function(module, *args, **kwargs)
            if (budget := _budget.get()) and budget.is_spent:
                budget.has_skipped = True
                return function(module, *args, **kwargs)
            if not _PLAIN.issuperset(map(type, (*args, *kwargs.values()))):
                args, kwargs = tuple(map(_resolved, args)), {key: _resolved(each) for key, each in kwargs.items()}
            dtype, runs, compiles = autocast_dtype(device_type), self._graph_runs, self._compiles
            with autocast(device_type, None):
                result = compiled(function, module, device_type, dtype, args, kwargs)
            if budget and self._compiles > compiles:
                budget.is_spent = budget.is_late()
            count({COMPILED_BLOCKS: int(self._graph_runs > runs)})
            return result

        return block

    def _compiled_for(self, cls: type, name: str) -> Callable[..., Any]:
        if (cls, name) not in self._compiled:
            # Dynamo keeps its cache, and counts its limit, on the code object. Each class gets its own.
            code = _in_precision.__code__.replace(co_name=f"{cls.__name__}_{name}")
            entry = types.FunctionType(code, globals())
            self._compiled[cls, name] = dynamo.compile_function(
                entry, backend=self._backend, dynamic=self._dynamic, fullgraph=self.fullgraph
            )
        return self._compiled[cls, name]

    def _backend(self, module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        subgraph = Subgraph.from_dynamo(module, example_inputs, __file__)
        try:
            compiled = self._compile_one(subgraph)
        except Exception as error:
            if not self._verified.is_sealed or dynamo.is_signal(error):
                raise
            log_swallowed("a new path does not compile, and will fail when it is prepared", error)
            compiled = CompiledSubgraph(partial(_fail, original(error).with_traceback(None)))
        self._compiles += 1
        if self._dynamic and (self._verified.is_sealed or self._compiles > MAX_COMPILES[True] // 2):
            self._fixes_floats = False
            dynamo.stop_specializing_floats()
        # Not the subgraph itself, whose example inputs are a real batch's activations.
        serial_number, as_traced, breaks = subgraph.serial_number, subgraph.as_traced, subgraph.breaks

        def run(*args: Any) -> Any:
            verified = self._verified
            if not verified.admits(serial_number):
                if self.fullgraph:
                    raise UnverifiedGraph("it takes a path that has not been verified")
                verified.note_unverified()
                return as_traced(*args)
            self._graph_runs += 1
            verified.note_subgraph(serial_number)
            result = compiled.run(*args)
            count(compiled.counts)
            if not self._sees_every_path and len(result) > 1:
                verified.check_backward(serial_number, result)
            if not verified.is_sealed:
                verified.note_left_to_eager(breaks | compiled.left_to_eager)
            return result

        return run


class _CompileFailed(Exception):
    """A new one for each call, so that the kept exception gathers no traceback."""

    def __init__(self, error: BaseException) -> None:
        self.inner_exception = error


def _fail(error: BaseException, *_: Any) -> Any:
    raise _CompileFailed(error) from error
