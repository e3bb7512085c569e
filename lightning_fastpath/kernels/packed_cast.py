"""Casts many tensors in one launch, and their gradients in another, inside compiled code."""

from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.tensors import foreach_copy_


def _pack(vectors: list[Tensor], dtype: torch.dtype) -> Tensor:
    packed = _allocate(vectors, dtype)
    foreach_copy_(packed.split_with_sizes(list(map(Tensor.numel, vectors))), vectors)
    return packed


def _allocate(vectors: list[Tensor], dtype: torch.dtype) -> Tensor:
    return vectors[0].new_empty(sum(map(Tensor.numel, vectors)), dtype=dtype)


def _cut(packed: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    parts = packed.split([torch.Size(shape).numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class _PackedCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group_sizes: list[int], dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        shapes = (tuple(tensor.shape) for tensor in tensors)
        ctx.groups = [[next(shapes) for _ in range(size)] for size in group_sizes]
        ctx.dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)  # a weight without a gradient stays out of the optimizer's step
        joined = [(sum(shape[0] for shape in group), *group[0][1:]) for group in ctx.groups]
        return tuple(_cut(torch.ops.fastpath.pack([each.flatten() for each in tensors], dtype), joined))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [
            (shape, each is not None) for group, each in zip(ctx.groups, gradients, strict=True) for shape in group
        ]
        given = [each.flatten() for each in gradients if each is not None]
        shapes = [shape for shape, is_given in wanted if is_given]
        parts = iter(_cut(torch.ops.fastpath.pack(given, ctx.dtype), shapes) if given else ())
        return (None, None, *(next(parts) if is_given else None for _, is_given in wanted))


def packed_cast(tensors: list[Tensor], group_sizes: list[int], dtype: torch.dtype) -> list[Tensor]:
    """For each group of successive tensors, ``torch.cat(group).to(dtype)``. All share one allocation."""
    return list(_PackedCast.apply(group_sizes, dtype, *tensors))


torch.library.define("fastpath::pack", "(Tensor[] vectors, ScalarType dtype) -> Tensor")
torch.library.impl("fastpath::pack", "CompositeExplicitAutograd", _pack)
torch.library.register_fake("fastpath::pack", _allocate)
torch.library.define("fastpath::packed_cast", "(Tensor[] tensors, int[] group_sizes, ScalarType dtype) -> Tensor[]")
torch.library.impl("fastpath::packed_cast", "CompositeImplicitAutograd", packed_cast)
