"""The convolutions of a traced graph that a pass may replace: 16-bit, of fixed sizes, batched and not dilated."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.nn import functional as F

from lightning_fastpath.rewrites.nodes import chained, example, has_static_shape


@dataclass(frozen=True)
class TracedConvolution:
    node: fx.Node
    operands: tuple[fx.Node, fx.Node, fx.Node | None]
    x: Tensor  # these three are examples
    weight: Tensor
    y: Tensor
    stride: list[int]
    padding: list[int]
    groups: int

    def replace_with(self, maps: fx.Node) -> None:
        """In the convolution's layout, on which a ``view`` or a dropout's mask may depend."""
        order = sorted(range(self.y.dim()), key=lambda dim: -self.y.stride()[dim])
        back = list(map(order.index, range(len(order))))
        with self.node.graph.inserting_before(self.node):
            result = chained(maps, ("permute", order), ("contiguous",), ("permute", back))
        result.meta.update(self.node.meta)
        self.node.replace_all_uses_with(result)
        self.node.graph.erase_node(self.node)


def convolutions_in(module: fx.GraphModule) -> Iterator[TracedConvolution]:
    for node in [each for each in module.graph.nodes if each.target in (F.conv2d, F.conv3d)]:
        if found := _described(node, *node.args, **node.kwargs):
            yield found


def _described(
    node: fx.Node,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> TracedConvolution | None:
    x, filters, y = map(example, (input, weight, node))
    if x is None or filters is None or y is None or x.dim() != filters.dim() or y.itemsize != 2:
        return None
    stride, padding, dilation = (_for_each_axis(each, x.dim() - 2) for each in (stride, padding, dilation))
    is_fixed = all(isinstance(each, int) for each in (*stride, *padding, groups))
    if not (is_fixed and has_static_shape(x) and has_static_shape(filters) and set(dilation) == {1}):
        return None
    return TracedConvolution(node, (input, weight, bias), x, filters, y, stride, padding, groups)


def _for_each_axis(setting: Any, axes: int) -> list[Any]:
    given = list(setting) if isinstance(setting, list | tuple) else [setting]
    return given * (axes // len(given))
