"""The CUDA graphs of one call, and their replay.

Inputs are copied in, and outputs and gradients are copied out, so nothing that the user holds is ever overwritten.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath._compat.tensors import foreach_copy_, foreach_mul
from lightning_fastpath.compile.program import Gradients, copy_in_order
from lightning_fastpath.core.pytree import Structure
from lightning_fastpath.cudagraphs.buffers import launches_for
from lightning_fastpath.cudagraphs.gradients import GradientWriter
from lightning_fastpath.cudagraphs.pools import Pool
from lightning_fastpath.cudagraphs.steps import Replayable
from lightning_fastpath.kernels import transpose
from lightning_fastpath.kernels.convert import Converter

_SMALL = 1 << 16  # elements. The launch of its copy takes longer than the copy


@dataclass(frozen=True)
class BackwardGraph:
    """One stage of a backward pass."""

    graph: Replayable
    indices: list[int]  # of the gradients that it completes
    present: list[bool]  # which of those exist
    input_gradients: Converter
    parameter_gradients: GradientWriter

    def replay(self) -> Gradients:
        with named_range("replay backward"):
            self.graph.replay()
            copies = chain(self.input_gradients(), self.parameter_gradients.deliver())
            return [next(copies) if present else None for present in self.present]


@dataclass(eq=False)
class CUDAGraphEntry:
    """One forward graph, its backward graphs, and their buffers.

    The buffers lie in the pool and are not held: none needs its value beyond the call, so other graphs may reuse them.
    """

    pool: Pool
    backward_pool: Pool
    forward_graph: Replayable | None
    backward_graphs: list[BackwardGraph]
    allocations: list[object]  # the graphs that only made the buffers, and in a stacked pool what the call saves
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_gradients: list[Tensor | None]
    output_orders: Sequence[tuple[int, ...]]
    structure: Structure
    differentiable: tuple[bool, ...]
    idle_inputs: frozenset[int]
    has_run_backward: bool = False

    def replay(self, tensors: Sequence[Tensor]) -> "ReplayResult":
        with named_range("replay forward"):
            with torch.no_grad():
                for buffers, pick in self._input_launches:
                    if len(buffers) == 1:
                        buffers[0].copy_(pick(tensors))
                    else:
                        foreach_copy_(buffers, pick(tensors))
            assert self.forward_graph is not None
            self.forward_graph.replay()
            result = ReplayResult(self, self._copy_outputs())
        self.pool.hold_for(result if self.backward_graphs else None)
        return result

    def _copy_outputs(self) -> list[Tensor]:
        copies = list(self.outputs)
        for indices in self._output_launches:
            if len(indices) == 1:
                copies[indices[0]] = copy_in_order(copies[indices[0]], self.output_orders[indices[0]])
            else:
                for index, copy in zip(indices, foreach_mul([copies[index] for index in indices], True), strict=True):
                    copies[index] = copy
        return copies

    @cached_property
    def _input_launches(self) -> list[tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]]:
        launches = launches_for(self.inputs, (each.numel() <= _SMALL for each in self.inputs))
        return [([self.inputs[index] for index in indices], itemgetter(*indices)) for indices in launches]

    @cached_property
    def _output_launches(self) -> list[list[int]]:
        return launches_for(self.outputs, (order == tuple(range(len(order))) for order in self.output_orders))

    def replay_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        if not self.has_run_backward:  # at the capture, the last step's gradients still held eager's segments
            self.has_run_backward = True
            torch.cuda.empty_cache()
        for static, given in zip(self.output_gradients, output_gradients, strict=True):
            if static is not None and given is not None:
                transpose.copy_(static, given)
        for graph in self.backward_graphs[:-1]:
            yield graph.replay()
        self.pool.hold_for(None)
        yield self.backward_graphs[-1].replay()

    def release_gradients(self) -> None:
        for graph in self.backward_graphs:
            graph.parameter_gradients.release()

    def destroy(self) -> None:
        self.forward_graph, self.backward_graphs, self.allocations = None, [], []
        self.inputs, self.outputs, self.output_gradients, self._input_launches = [], [], [], []


class ReplayResult:
    """A forward pass from a graph. While it lives, no other call may use its pool."""

    def __init__(self, entry: CUDAGraphEntry, outputs: list[Tensor]) -> None:
        graphs = entry.backward_graphs
        self._entry, self._outputs = entry if graphs else None, outputs
        self.structure, self.differentiable, self.idle_inputs = entry.structure, entry.differentiable, entry.idle_inputs
        self.stages: Sequence[Sequence[int]] = [graph.indices for graph in graphs] if len(graphs) > 1 else ()

    def take_outputs(self) -> list[Tensor]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def can_differentiate(self, output_gradients: Gradients) -> bool:
        # A missing gradient is not a zero: it leaves some parameters out of the optimizer's step.
        expected = self._entry.output_gradients if self._entry else []
        return [given is None for given in output_gradients] == [static is None for static in expected]

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        gradients = list(chain.from_iterable(self.staged_backward(output_gradients)))
        by_index = dict(zip(chain.from_iterable(self.stages), gradients, strict=False))
        return [by_index.get(index, gradient) for index, gradient in enumerate(gradients)]

    def staged_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        entry, self._entry = self._entry, None
        assert entry is not None
        yield from entry.replay_backward(output_gradients)
