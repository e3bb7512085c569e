"""The two kernels that a norm can be given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lightning_fastpath.kernels import apex_group_norm
from lightning_fastpath.kernels import group_norm as _registers_the_op  # noqa: F401


@dataclass(frozen=True)
class NormKernel:
    op: Any
    takes: Callable[[int, Any, bool], bool]  # groups, channels, and whether there are weights
    takes_shift: bool
    extra_names: tuple[str, ...] = ()

    def counts(self, silu: bool) -> dict[str, int]:
        return dict.fromkeys(["group_norm", *["group_norm_silu"] * silu, *self.extra_names], 1)


TRITON = NormKernel(torch.ops.fastpath.group_norm.default, lambda *_: True, True)
APEX = NormKernel(torch.ops.fastpath.apex_group_norm.default, apex_group_norm.takes, False, ("group_norm_apex",))
