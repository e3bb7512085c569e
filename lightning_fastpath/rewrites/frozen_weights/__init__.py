"""Frozen weights are cast for autocast once, and again only after someone has written to them.

A tensor's version counter cannot tell when: it misses fused optimizers and writes through ``.data``, which is
how most EMAs are updated. On a GPU the weights are hashed, and on a CPU their memory is marked.
"""

import weakref
from functools import partial

import torch
from torch import nn

from lightning_fastpath import kernels
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.core.allocation import lasting
from lightning_fastpath.kernels.recast import Mirror, Recaster, can_mirror
from lightning_fastpath.rewrites.frozen_weights import marks
from lightning_fastpath.rewrites.protocol import Declined, Edit, Rewrite, Site


class FrozenWeights(Rewrite):
    name = "frozen_weights"

    def __init__(self) -> None:
        self._mirrors: weakref.WeakValueDictionary[tuple[object, ...], Mirror] = weakref.WeakValueDictionary()

    def prepare(self, site: Site) -> Edit | Declined | None:
        dtype, on_gpu = site.global_state.autocast, site.global_state.device_type == "cuda"
        frozen = [parameter for parameter, _ in site.only_cast if not parameter.requires_grad]
        if dtype is None or not frozen:
            return None
        if not site.one_path:
            return Declined("its code may take other paths, on which they are not cast")
        if on_gpu and (reason := kernels.why_unavailable("cuda")):
            return Declined(f"noticing writes to them {reason}")
        frozen = [parameter for parameter in frozen if can_mirror(parameter) and (on_gpu or marks.can_mark(parameter))]
        if not frozen:
            return Declined("they are not contiguous fp32 tensors in memory of their own, so a write could be missed")
        with lasting(frozen[0].device):
            mirrors = [self._mirror(p, dtype, layout) for p, layout in zip(frozen, site.layouts(frozen), strict=True)]
        return Edit(
            counts={self.name: len(mirrors)},
            weights=lambda: zip(frozen, (mirror.cast for mirror in mirrors), strict=True),
            before_call=Recaster(mirrors) if on_gpu else partial(marks.recast_written, mirrors),
        )

    def _mirror(self, parameter: nn.Parameter, dtype: torch.dtype, layout: torch.memory_format) -> Mirror:
        key = (storage_id(parameter), parameter.storage_offset(), parameter.shape, dtype, layout)
        if (mirror := self._mirrors.get(key)) is None:
            cast = nn.Parameter(torch.empty_like(parameter, dtype=dtype, memory_format=layout), requires_grad=False)
            mirror = self._mirrors[key] = Mirror.of(parameter.detach(), cast)
        return mirror
