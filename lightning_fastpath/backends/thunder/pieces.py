"""Cuts a graph into pieces for Thunder, around the calls that only torch does as eager does."""

import operator
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from thunder.dynamo.utils import is_node_supported_by_thunder
from torch import Tensor, fx
from torch.nn import functional as F

from lightning_fastpath._compat import tensors
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.backends.compiled import Compiled
from lightning_fastpath.backends.thunder.casts import OPERATORS, VALUE, WRITES, UnderAutocast
from lightning_fastpath.backends.thunder.executor import KERNELS
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.core.subgraphs import copy_to_new_graph

# Thunder would round attention's scores to 16 bits, and a batch norm updates its statistics without saying so.
# It has no backward pass for adaptive pooling, which it claims to support.
_TORCH_ONLY = (
    F.scaled_dot_product_attention,
    F.batch_norm,
    torch.batch_norm,
    F.instance_norm,
    torch.instance_norm,
    F.adaptive_avg_pool2d,
)


def in_pieces(module: fx.GraphModule, jit: Callable[[Any], Callable[..., Any]]) -> Compiled:
    graph = module.graph
    calls = [node for node in graph.nodes if OPERATORS in node.meta]
    written = _storages([node.meta[WRITES] for node in calls])
    for node in calls:
        if _is_idle_dropout(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    suited = {node for node in graph.nodes if OPERATORS in node.meta and _suits_thunder(node, written)}
    left = {_name(node) for node in graph.nodes if node not in suited and _computes(node)}
    runs = [list(nodes) for is_suited, nodes in groupby(graph.nodes, suited.__contains__) if is_suited]
    for nodes in runs:
        if any(map(_computes, nodes)):
            _hand_over(nodes, jit)
    module.recompile()
    return Compiled(module.forward, left)


def _suits_thunder(node: fx.Node, written: set[int]) -> bool:
    """Thunder draws other random numbers, and its views of a tensor do not see a write to it."""
    is_random = any(torch.Tag.nondeterministic_seeded in op.tags for op in node.meta[OPERATORS])
    if is_random or node.meta[WRITES] or written & _storages(node.meta.get(VALUE)):
        return False
    if node.target in _TORCH_ONLY or isinstance(node.target, UnderAutocast) or not tensors_in(node.meta.get(VALUE)):
        return False
    if node.target in KERNELS or (node.target is operator.getitem and not node.meta[OPERATORS]):
        return True
    return is_node_supported_by_thunder(node, {})[0]


def _is_idle_dropout(node: fx.Node) -> bool:
    return node.target is F.dropout and bool(node.args) and not node.meta[OPERATORS]


def _computes(node: fx.Node) -> bool:
    return isinstance(node.target, UnderAutocast) or any(not op.is_view for op in node.meta.get(OPERATORS, ()))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def _storages(tree: Any) -> set[int]:
    return set(map(storage_id, tensors_in(tree)))


def _hand_over(nodes: list[fx.Node], jit: Callable[[Any], Callable[..., Any]]) -> None:
    graph, inside = nodes[0].graph, set(nodes)
    piece, inputs, copies = copy_to_new_graph(nodes)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    piece.output(tuple(copies[node] for node in outputs))
    jitted = jit(fx.GraphModule(torch.nn.Module(), piece).forward)
    strides = [_dense_strides(node.meta[VALUE]) for node in outputs]

    def thunder_piece(*args: Any) -> list[Any]:
        return list(map(_with_strides, jitted(*args), strides))

    with graph.inserting_before(nodes[-1].next):
        results = graph.call_function(thunder_piece, tuple(inputs))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (results, index))
            result.meta[VALUE] = node.meta[VALUE]
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)


def _dense_strides(value: Any) -> tuple[int, ...] | None:
    is_dense = isinstance(value, Tensor) and tensors.is_dense(value)
    return value.stride() if is_dense else None


def _with_strides(value: Any, strides: tuple[int, ...] | None) -> Any:
    """Thunder does not trace strides, but a view needs eager's, and dropout draws its mask in memory order."""
    if strides is None or all(
        size == 1 or a == b for size, a, b in zip(value.shape, value.stride(), strides, strict=True)
    ):
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)
