"""Helpers for passes over the graphs that Dynamo traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lightning_fastpath.core.shapes import example, has_static_shape

__all__ = ["dtype_of", "example", "fuse", "has_static_shape", "only_user", "pair"]


def dtype_of(node: Any) -> torch.dtype | None:
    return None if (value := example(node)) is None else value.dtype


def pair(value: Any) -> tuple[Any, Any]:
    """A setting for height and width, which may be given once for both."""
    return (value[0], value[-1]) if isinstance(value, list | tuple) else (value, value)


def only_user(node: fx.Node) -> fx.Node | None:
    """The one reader of ``node``, if it takes it as its first argument."""
    user = next(iter(node.users), None)
    return user if user and len(node.users) == 1 and user.args[:1] == (node,) else None


def fuse(chain: Sequence[fx.Node], op: Any, arguments: tuple[Any, ...]) -> None:
    """Replace ``chain``, of which only the last node is read elsewhere, by one call where its first node stood."""
    graph = chain[0].graph
    with graph.inserting_after(chain[0]):
        fused = graph.call_function(op, arguments)
    fused.meta.update(chain[-1].meta)
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        graph.erase_node(node)
