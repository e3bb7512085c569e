"""What Dynamo knows about the tensors of a traced graph."""

from typing import Any

from torch import Tensor, fx


def example(node: Any) -> Tensor | None:
    """A fake tensor with the shape, dtype and ``requires_grad`` that the node has in eager."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def has_static_shape(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape)
