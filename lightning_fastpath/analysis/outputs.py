"""How the outputs of a call hang together in eager: which derive from which, and which share memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from lightning_fastpath._compat.autograd import is_compiled
from lightning_fastpath._compat.tensors import is_dense, is_view, storage_id
from lightning_fastpath.analysis.effects import autograd_nodes
from lightning_fastpath.core.shapes import span


@dataclass(frozen=True)
class Alias:
    """An output that is another tensor, or a view of it."""

    source: int | Tensor  # an index into the inputs and then the outputs, or a tensor of the model's
    geometry: tuple[Sequence[int], Sequence[int], int] | None  # shape, strides and offset from the source's
    is_detached: bool = False

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        source = tensors[self.source] if isinstance(self.source, int) else self.source
        if self.geometry is None:
            return source
        shape, strides, offset = self.geometry
        return (source.detach() if self.is_detached else source).as_strided(
            shape, strides, source.storage_offset() + offset
        )


def find_aliases(outputs: Sequence[Tensor], inputs: Sequence[Tensor], kept: Iterable[Tensor]) -> dict[int, Alias]:
    """By the output's index. ``kept`` are the model's tensors that the call has read."""
    sources: dict[int, list[tuple[int | Tensor, Tensor]]] = {}
    for index, tensor in enumerate(inputs):
        sources.setdefault(storage_id(tensor), []).append((index, tensor))
    for tensor in kept:
        sources.setdefault(storage_id(tensor), []).append((tensor, tensor))
    aliases = {}
    # Whatever may be a source comes first.
    for index, output in sorted(
        enumerate(outputs), key=lambda pair: (-span(pair[1]), not pair[1].requires_grad, is_view(pair[1]))
    ):
        candidates = sources.setdefault(storage_id(output), [])
        same = [source for source, tensor in candidates if tensor is output]
        viewed = [(source, tensor) for source, tensor in candidates if _is_view_of(output, tensor)]
        if same:
            aliases[index] = Alias(same[0], None)
        elif len(viewed) == 1:
            source, tensor = viewed[0]
            offset = int(output.storage_offset() - tensor.storage_offset())
            aliases[index] = Alias(source, (output.shape, output.stride(), offset), not output.requires_grad)
        elif is_dense(output):
            candidates.append((len(inputs) + index, output))
    return aliases


def find_ancestors(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[int, list[int]]:
    """For each differentiable output, the others that it derives from. Each comes after those."""
    edges = {index: (each.grad_fn, each.output_nr) for index, each in enumerate(outputs) if each.grad_fn is not None}
    ends = {get_gradient_edge(each).node for each in inputs if each.requires_grad}
    indices = {edge: index for index, edge in edges.items() if edge[0] not in ends}
    beneath: dict[Any, frozenset[int]] = dict.fromkeys((None, *ends), frozenset())
    waiting: list[Any] = [node for node, _ in indices] if len(indices) > 1 else []
    while waiting:
        following = waiting[-1].next_functions
        if unknown := [node for node, _ in following if node not in beneath]:
            waiting += unknown
        else:
            reached = frozenset(indices[edge] for edge in following if edge in indices)
            beneath[waiting.pop()] = reached.union(*(beneath[node] for node, _ in following))
    found = {index: sorted(beneath.get(node, ())) for (node, _), index in indices.items()}
    return dict(sorted(found.items(), key=lambda pair: len(pair[1])))


def find_idle_inputs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> frozenset[int]:
    """Such as an RNN's state that the call detaches. An edge to it could lead into a graph that has been freed."""
    edges = {index: get_gradient_edge(each) for index, each in enumerate(inputs) if each.requires_grad}
    if not edges:
        return frozenset()
    nodes = autograd_nodes(outputs, inputs)
    if any(isinstance(each, BackwardCFunction) and not is_compiled(each) for each in nodes):
        return frozenset()  # a reentrant checkpoint reaches what its function has closed over
    reached = {node for each in nodes for node, _ in each.next_functions}
    reached.update(get_gradient_edge(each).node for each in outputs if each.requires_grad)
    return frozenset(index for index, edge in edges.items() if edge.node not in reached)


def _is_view_of(view: Tensor, source: Tensor) -> bool:
    offset = view.storage_offset() - source.storage_offset()
    is_plain = view.dtype == source.dtype and not any(each.is_conj() or each.is_neg() for each in (view, source))
    if not (is_plain and view.numel() and 0 <= offset <= span(source) - span(view)):
        return False
    if not view.requires_grad or not source.requires_grad:
        return not view.requires_grad
    # A custom function can return a view and have a backward pass of its own, as a gradient reversal does.
    node, target = view.grad_fn, get_gradient_edge(source)
    while (
        is_view(view) and node is not None and not isinstance(node, BackwardCFunction) and len(node.next_functions) == 1
    ):
        node, number = node.next_functions[0]
        if node is target.node:
            return number == target.output_nr
    return False
