"""The shapes of tensors, real ones and those of a traced graph."""

from typing import Any

from torch import Tensor, fx


def example(node: Any) -> Tensor | None:
    """A fake tensor with the shape, dtype and ``requires_grad`` that the node has in eager."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def has_static_shape(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape)


def span(tensor: Tensor) -> int:
    """The elements of memory from its first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
