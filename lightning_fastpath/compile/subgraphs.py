"""One graph that Dynamo has traced: compiling it, and running it once it is verified."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from lightning_fastpath._compat import dynamo
from lightning_fastpath.backends import GraphCompiler
from lightning_fastpath.backends.autocast import widen_interpolation
from lightning_fastpath.backends.checks import checking_operators
from lightning_fastpath.backends.compiled import Compiled
from lightning_fastpath.backends.traced import has_checkpoint, runnable
from lightning_fastpath.compile.tails import cut_off_tail
from lightning_fastpath.core.shapes import example
from lightning_fastpath.rewrites.protocol import GraphPass

_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Subgraph:
    module: fx.GraphModule
    example_inputs: list[Any]
    as_traced: Callable[..., Any]  # without rewrites, whatever is done to `module` later
    breaks: set[str]  # the line that Dynamo could not trace, if it ends at one
    serial_number: int = field(default_factory=_serial_numbers.__next__)

    @classmethod
    def from_dynamo(cls, module: fx.GraphModule, example_inputs: list[Any], own_file: str) -> "Subgraph":
        """A break in ``own_file`` is none of the user's."""
        dynamo.generate_forward(module)
        as_traced = (runnable(module) if has_checkpoint(module) else module).forward
        frames = [frame for frame in [dynamo.graph_break(module)] if frame and frame.filename != own_file]
        breaks = {f"line {frame.lineno} of {os.path.basename(frame.filename)}" for frame in frames}
        return cls(module, example_inputs, as_traced, breaks)


@dataclass(frozen=True)
class CompiledSubgraph:
    run: Callable[..., Any]
    counts: Counter[str] = field(default_factory=Counter)  # of the rewrites in it

    @property
    def left_to_eager(self) -> set[str]:
        return self.run.left_to_eager if isinstance(self.run, Compiled) else set()


def compile_subgraph(subgraph: Subgraph, compiler: GraphCompiler, passes: Sequence[GraphPass] = ()) -> CompiledSubgraph:
    if checking := checking_operators(subgraph.module):
        return CompiledSubgraph(Compiled(subgraph.as_traced, checking))
    widen_interpolation(subgraph.module)
    counts = sum((graph_pass(subgraph.module) for graph_pass in passes), Counter[str]())
    tail, run = cut_off_tail(subgraph.module), compiler(subgraph.module, subgraph.example_inputs)
    compiled = CompiledSubgraph(run, counts)
    if tail is None:
        return compiled
    return CompiledSubgraph(Compiled(lambda *args: tail(*run(*args)), compiled.left_to_eager), counts)


def unless_on_host(compile_one: Callable[[Subgraph], CompiledSubgraph], subgraph: Subgraph) -> CompiledSubgraph:
    """For a region that draws on the host. A replay repeats that work, which it could not see in compiled code."""
    if any(map(_is_on_host, subgraph.module.graph.nodes)):
        return CompiledSubgraph(Compiled(subgraph.as_traced, {"code that uses random numbers from the host"}))
    return compile_one(subgraph)


def _is_on_host(node: fx.Node) -> bool:
    value = example(node)
    # That is how Dynamo passes a Python float.
    is_float = node.op == "placeholder" and value is not None and value.dtype == torch.float64 and not value.dim()
    return value is not None and value.is_cpu and not is_float
