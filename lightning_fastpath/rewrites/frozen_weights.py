"""Frozen weights are cast for autocast once, and again only after someone has written to them.

A tensor's version counter misses writes through ``.data``, which is how most EMAs are updated. So each
source is marked copy-on-write instead. With no second owner that costs no copy, and torch clears the
mark whenever anyone asks for write access to the memory.
"""

import weakref
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from lightning_fastpath.config import RegionOptions
from lightning_fastpath.rewrites.protocol import Declined, Edit, Site

_is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(eq=False)
class _Copy:
    source: Tensor
    cast: Tensor
    stale: bool = True


# One table for the process, because a mark belongs to the memory, whichever region set it.
_copies: weakref.WeakValueDictionary[tuple[object, ...], _Copy] = weakref.WeakValueDictionary()


class FrozenWeights:
    name = "frozen_weights"

    def check(self, options: RegionOptions, device_type: str) -> None:
        """No option demands it."""

    def prepare(self, site: Site) -> Edit | Declined | None:
        dtype = site.ambient.autocast
        frozen = [parameter for parameter in site.only_cast if not parameter.requires_grad]
        if dtype is None or not frozen:
            return None
        if not site.one_path:
            return Declined("its code may take other paths, on which they are not cast")
        filters = {id(module.weight) for module in site.modules if isinstance(module, nn.Conv2d | nn.Conv3d)}
        relaid = filters if "channels_last" in site.earlier else set()
        try:
            copies = [_copy_of(parameter, dtype, id(parameter) in relaid) for parameter in frozen]
            _refresh(copies)
        except RuntimeError as error:  # shared or memory-mapped storage cannot be marked
            return Declined(f"writes to them could not be detected ({str(error).splitlines()[0]})")
        return Edit(
            counts={self.name: len(copies)},
            weights=[(parameter, copy.cast) for parameter, copy in zip(frozen, copies, strict=True)],
            before_call=partial(_refresh, copies),
        )


def _copy_of(parameter: nn.Parameter, dtype: torch.dtype, channels_last: bool) -> _Copy:
    place = (parameter.untyped_storage()._cdata, parameter.storage_offset(), parameter.shape, parameter.stride())
    key = (*place, dtype, channels_last)
    if (copy := _copies.get(key)) is None:
        if parameter.is_cpu and parameter.is_shared():
            raise RuntimeError("other processes can write to their shared memory")
        layout = _CHANNELS_LAST[parameter.dim()] if channels_last else torch.preserve_format
        cast = nn.Parameter(torch.empty_like(parameter, dtype=dtype, memory_format=layout), requires_grad=False)
        copy = _copies[key] = _Copy(parameter.detach(), cast)
    return copy


def _refresh(copies: list[_Copy]) -> None:
    if all(not copy.stale and _is_unwritten(copy.source) for copy in copies):
        return
    for copy in list(_copies.values()):  # before any mark is set again, since sources may share memory
        copy.stale = copy.stale or not _is_unwritten(copy.source)
    for copy in copies:
        if copy.stale:
            copy.cast.data.copy_(copy.source)
            torch._lazy_clone(copy.source)
            copy.stale = False
