"""A tensor's memory and its holders, and operators on lists of tensors."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

version = attrgetter("_version")
is_view = Tensor._is_view
use_count = Tensor._use_count  # type: ignore[attr-defined]
make_wrapper_subclass = Tensor._make_wrapper_subclass
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false
assert_async = torch._assert_async
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul

VERSION = "_version"  # the name by which code reads it
OWN_MARKS = ("_dynamo", "_fsdp", "_has_dynamo", "_specialize_on")  # of the attributes that torch itself sets
DLPACK_EXPORTS = ("_to_dlpack", "_to_dlpack_versioned")  # the C functions that hand a tensor's memory out


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def storage_use_count(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def read_only_address(tensor: Tensor) -> tuple[int, int]:
    """Unlike ``data_ptr``, it does not end copy-on-write."""
    return torch._C._data_address(tensor), int(tensor.storage_offset())  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: Tensor) -> None:
    torch._lazy_clone(tensor)


def non_owning_storage(storage: torch.UntypedStorage) -> Any:
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
