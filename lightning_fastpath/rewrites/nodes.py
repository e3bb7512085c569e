"""Helpers for passes over the graphs that Dynamo traces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath.core.shapes import example, has_static_shape

__all__ = [
    "ALIGNED",
    "chained",
    "dtype_of",
    "example",
    "fuse",
    "has_static_shape",
    "only_user",
    "padded_rows",
    "pair",
    "with_dependents",
]

ALIGNED = 8  # 16-bit elements. Tensor cores need rows that start at multiples of 16 bytes
_TILE = 64


def dtype_of(node: Any) -> torch.dtype | None:
    return None if (value := example(node)) is None else value.dtype


def pair(value: Any) -> tuple[Any, Any]:
    """A setting for height and width, which may be given once for both."""
    return (value[0], value[-1]) if isinstance(value, list | tuple) else (value, value)


def only_user(node: fx.Node) -> fx.Node | None:
    """The one reader of ``node``, if it takes it as its first argument."""
    user = next(iter(node.users), None)
    return user if user and len(node.users) == 1 and user.args[:1] == (node,) else None


def with_dependents(graph: fx.Graph, is_source: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """Those nodes and all that depends on them, in the graph's order and without its output."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op != "output" and (is_source(node) or any(each in found for each in node.all_input_nodes)):
            found[node] = None
    return list(found)


def chained(node: fx.Node, *calls: tuple[Any, ...]) -> fx.Node:
    """Each is a method's name with its arguments."""
    for name, *arguments in calls:
        node = node.graph.call_method(name, (node, *arguments))
    return node


def fuse(chain: Sequence[fx.Node], op: Any, arguments: tuple[Any, ...]) -> None:
    """Replace ``chain``, of which only the last node is read elsewhere, by one call where its first node stood."""
    graph = chain[0].graph
    with graph.inserting_after(chain[0]):
        fused = graph.call_function(op, arguments)
    fused.meta.update(chain[-1].meta)
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        graph.erase_node(node)


def padded_rows(weight: fx.Node, bias: fx.Node | None, width: int) -> tuple[fx.Node, fx.Node | None]:
    """A linear layer's operands, with zeros for more outputs if ``width`` is not aligned."""
    if width % ALIGNED == 0:
        return weight, bias
    graph, extra = weight.graph, -width % (_TILE if width > _TILE else ALIGNED)
    padded_weight = graph.call_function(F.pad, (weight, (0, 0, 0, extra)))
    return padded_weight, bias and graph.call_function(F.pad, (bias, (0, extra)))
