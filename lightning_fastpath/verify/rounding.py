"""How coarsely a region rounds, and moving values by that much so that all later roundings fall anew."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

_NUDGED_BYTES = 64 << 20
# Wide types are limited by the order of long sums, not by their last bit.
_MIN_STEP = {torch.float32: 1e-5, torch.float64: 1e-12}
_TF32_STEP = 2.0**-10
_FP16_UNDERFLOW = 2.0**-20  # what a sum can lose whose terms are each too small for fp16


def rounding_step(dtypes: set[torch.dtype], tf32: bool) -> float:
    """The relative spacing of the coarsest of the types that a region computes in."""
    steps = [_MIN_STEP.get(dtype, torch.finfo(dtype).eps) for dtype in dtypes if dtype.is_floating_point]
    if tf32 and torch.float32 in dtypes:
        steps.append(_TF32_STEP)
    return max(steps, default=_MIN_STEP[torch.float32])


def underflow(dtypes: set[torch.dtype]) -> float:
    """Eager flushes tiny fp16 values to zero where a compiler keeps them in fp32."""
    return _FP16_UNDERFLOW if torch.float16 in dtypes else 0.0


@dataclass(frozen=True)
class Nudge:
    """Moves each element by up to half a step. The same draw with a negative step makes the opposite moves."""

    step: float = 0.0
    draw: int = 0

    def copy_of(self, tensor: Tensor, index: int) -> Tensor:
        """``index`` tells the tensors of one run apart."""
        wide = torch.promote_types(tensor.dtype, torch.float32)
        generator = torch.Generator(tensor.device).manual_seed((self.draw << 20) + index)
        factor = torch.rand(tensor.shape, generator=generator, device=tensor.device, dtype=wide)
        return torch.empty_like(tensor).copy_(factor.sub_(0.5).mul_(self.step).add_(1).mul_(tensor.detach()))

    @contextmanager
    def applied_to(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """The smallest of them point at moved copies meanwhile. They stay the same objects, which code may go by."""
        originals, budget = [], _NUDGED_BYTES if self.step else 0
        try:
            for index, weight in enumerate(sorted(weights, key=Tensor.numel)):
                if (budget := budget - weight.nbytes) >= 0 and weight.is_floating_point():
                    originals.append((weight, weight.data))
                    weight.data = self.copy_of(weight, index)
            yield
        finally:
            for weight, data in originals:
                weight.data = data
