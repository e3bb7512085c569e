"""Autocast leaves a mixture's experts in fp32, where torch's grouped matmul waits for the device in each call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath import kernels
from lightning_fastpath._compat.dispatch import GROUPED_MATMUL_NAME
from lightning_fastpath.core.patching import swapped
from lightning_fastpath.kernels.grouped_matmul import grouped_matmul
from lightning_fastpath.rewrites.protocol import Declined, Edit, Rewrite, Site, count


class GroupedMatmul(Rewrite):
    name = "grouped_matmul"

    def prepare(self, site: Site) -> Edit | Declined | None:
        state = site.global_state
        if not site.has_grouped_matmuls:
            return None
        if reason := kernels.why_unavailable(state.device_type):
            return Declined(f"the kernel {reason}")
        # Three TF32 products keep about 21 bits. Only a run that has asked for fp32 throughout gets all 24.
        has_tf32 = state.device_type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() >= (8,)
        precision = "tf32x3" if has_tf32 and (state.autocast or state.tf32[0]) else "ieee"
        stand_in = partial(_multiply, getattr(torch, GROUPED_MATMUL_NAME), precision)
        return Edit(around=partial(swapped, [(vars(torch), GROUPED_MATMUL_NAME, stand_in)]))


def _multiply(native: Any, precision: str, a: Tensor, b: Tensor, offs: Tensor | None = None, **others: Any) -> Tensor:
    if (
        offs is None
        or any(each is not None for each in others.values())
        or (a.dtype, b.dtype, offs.dtype) != (torch.float32, torch.float32, torch.int32)
        or (a.dim(), b.dim()) != (2, 3)
        or (offs.shape, a.shape[1]) != (b.shape[:1], b.shape[1])
        or not (a.numel() and b.numel() and a.device == b.device == offs.device)
    ):
        return native(a, b, offs=offs, **others)
    count({GroupedMatmul.name: 1})
    return grouped_matmul(a, b, offs, precision)
