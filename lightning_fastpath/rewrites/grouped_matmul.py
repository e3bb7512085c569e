"""Autocast leaves a mixture's experts in fp32, where torch's grouped matmul waits for the device in each call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.core.patching import swapped
from lightning_fastpath.kernels.grouped_matmul import grouped_matmul
from lightning_fastpath.rewrites.protocol import Declined, Edit, Rewrite, Site, count


class GroupedMatmul(Rewrite):
    name = "grouped_matmul"

    def prepare(self, site: Site) -> Edit | Declined | None:
        state = site.global_state
        if not site.has_grouped_matmuls or state.device_type != "cuda":
            return None
        if reason := kernels.why_unavailable(state.device_type):
            return Declined(f"the kernel {reason}")
        # Three bf16 products keep 16 bits, twice autocast's. A run that has asked for fp32 gets all 24.
        on_tensor_cores = torch.cuda.get_device_capability() >= (8,)
        splits = on_tensor_cores and bool(state.autocast or state.tf32[0])
        return Edit(around=partial(swapped, [(vars(F), "grouped_mm", partial(_multiply, F.grouped_mm, splits))]))


def _multiply(
    native: Any, splits: bool, mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None, **others: Any
) -> Tensor:
    if (
        offs is None
        or any(each is not None for each in others.values())
        or (mat_a.dtype, mat_b.dtype, offs.dtype) != (torch.float32, torch.float32, torch.int32)
        or (mat_a.dim(), mat_b.dim()) != (2, 3)
        or (offs.shape, mat_a.shape[1]) != (mat_b.shape[:1], mat_b.shape[1])
        or not (mat_a.numel() and mat_b.numel() and mat_a.device == mat_b.device == offs.device)
    ):
        return native(mat_a, mat_b, offs=offs, **others)
    count({GroupedMatmul.name: 1})
    return grouped_matmul(mat_a, mat_b, offs, splits)
