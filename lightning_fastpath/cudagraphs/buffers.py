"""The tensors through which values enter and leave a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fastpath._compat.tensors import non_owning_storage


def static_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_with_same_strides(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in tensors]


def _with_same_strides(tensor: Tensor) -> Tensor:
    """A copy that keeps small gaps, such as those of ``tokens[:, 1:]``, since compiled code is tied to them."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:  # its elements overlap
            return tensor.clone()
        span += stride * (size - 1)
    fits = 0 < span <= 2 * tensor.numel()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) if fits else tensor.clone()


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may hand out again once ``tensor`` is gone."""
    storage = tensor.untyped_storage()
    if not storage.nbytes() or tensor.is_conj() or tensor.is_neg():  # an alias would lose those marks
        return tensor.detach()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(non_owning_storage(storage), tensor.storage_offset(), tensor.shape, tensor.stride())


def weak_ref_tensors(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if gradient is None else weak_ref_tensor(gradient) for gradient in gradients]
