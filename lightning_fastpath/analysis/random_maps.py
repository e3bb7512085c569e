"""Random numbers in the shape of a feature map. They are drawn in memory order, so the layout decides their places."""

import inspect
import traceback
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import Tensor, nn

_DROPOUT = nn.Dropout.forward


class RandomMap(NamedTuple):
    dropout: nn.Dropout | None  # that has drawn it, unless that changes its input or has code of its own
    order: tuple[int, ...]  # of its dimensions in memory


def drawn_like(tensor: Tensor) -> Iterator[RandomMap]:
    """Ask while an operator draws for ``tensor``. Nothing, unless that may come from a convolution."""
    is_flattened = tensor.dim() == 3 and not tensor.is_contiguous() and tensor.transpose(1, 2).is_contiguous()
    if is_flattened or (tensor.dim() >= 4 and tensor.shape[2:].numel() > 1):
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        module = next((frame.f_locals["self"] for frame in frames if frame.f_code is _DROPOUT.__code__), None)
        is_plain = module is not None and type(module).forward is _DROPOUT and not module.inplace
        yield RandomMap(module if is_plain else None, tensor.dim_order())


def dropout_orders(maps: Collection[RandomMap]) -> dict[nn.Module, tuple[int, ...]]:
    """Empty unless all maps are drawn by such modules, each in one order."""
    orders: dict[nn.Module, tuple[int, ...]] = {each.dropout: each.order for each in maps if each.dropout}
    return orders if len(orders) == len(maps) else {}
