"""The tensors through which values enter and leave a graph."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_fastpath._compat.tensors import non_owning_storage

_FOREACH_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)


def static_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_with_same_strides(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in tensors]


def with_static_strides(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of only those whose static copy has other strides. Then one compiled graph serves both."""
    return [each if each.is_contiguous() or _keeps_strides(each) else static_copies([each])[0] for each in tensors]


def _with_same_strides(tensor: Tensor) -> Tensor:
    if not _keeps_strides(tensor):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _keeps_strides(tensor: Tensor) -> bool:
    """Small gaps are kept, such as those of ``tokens[:, 1:]``, since compiled code is tied to them."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:  # its elements overlap
            return False
        span += stride * (size - 1)
    return 0 < span <= 2 * tensor.numel()


def launches_for(tensors: Sequence[Tensor], may_share: Iterable[bool]) -> list[list[int]]:
    """Their indices, in lists that one launch can copy. For a list of mixed dtypes, torch makes one for each tensor."""
    launches: dict[object, list[int]] = {}
    for index, (each, flag) in enumerate(zip(tensors, may_share, strict=True)):
        shares = flag and each.is_contiguous() and each.dtype in _FOREACH_DTYPES
        launches.setdefault((each.dtype, each.device) if shares else index, []).append(index)
    return list(launches.values())


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may hand out again once ``tensor`` is gone."""
    storage = tensor.untyped_storage()
    if not storage.nbytes() or tensor.is_conj() or tensor.is_neg():  # an alias would lose those marks
        return tensor.detach()
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(non_owning_storage(storage), tensor.storage_offset(), tensor.shape, tensor.stride())


def weak_ref_tensors(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if gradient is None else weak_ref_tensor(gradient) for gradient in gradients]
