"""Enough of a tensor to compare it, so that no second set of gradients has to be kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_LENGTH = 16381  # a prime, so that a fold mixes a tensor's columns
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Sketch:
    sample: Tensor  # elements at even distances
    fold: Tensor | None  # sums with random signs, to which every element adds. None if one is not finite
    shape: torch.Size
    dtype: torch.dtype


Sketches = Mapping[str, Sketch | None]


def sketch(tensor: Tensor | None) -> Sketch | None:
    if tensor is None:
        return None
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    flat = real.reshape(-1)
    stride = max(flat.numel() // _LENGTH, 1)
    while math.gcd(stride, flat.numel()) > 1 and stride > 1:  # so that the sample visits every column
        stride += 1
    sample = flat[::stride].to("cpu", torch.float64, copy=True)
    fold = sample if stride == 1 else _folded(flat).to("cpu", torch.float64)
    return Sketch(sample, fold if fold.isfinite().all() else None, tensor.shape, tensor.dtype)


def comparable(expected: Sketch, *others: Sketch) -> list[Tensor] | None:
    """The values of each, without those where ``expected`` overflows. None if another has a new size or overflow."""
    if any(other.shape != expected.shape for other in others):
        return None
    if expected.fold is not None:
        folds = [each.fold for each in (expected, *others) if each.fold is not None]
        return folds if len(folds) > len(others) else None
    samples = [each.sample[expected.sample.isfinite()] for each in (expected, *others)]
    return samples if all(sample.isfinite().all() for sample in samples) else None


def _folded(flat: Tensor) -> Tensor:
    """It keeps the root mean square, of a tensor and of a difference, also where few elements make it up."""
    wide = torch.float64 if flat.dtype == torch.float64 or not flat.is_floating_point() else torch.float32
    rows, rest = divmod(flat.numel(), _LENGTH)
    signs = torch.randint(2, (rows, 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    total = torch.zeros(_LENGTH, dtype=wide, device=flat.device)
    total[:rest] = flat[rows * _LENGTH :]
    parts = flat[: rows * _LENGTH].view(rows, _LENGTH).split(_ROWS_AT_ONCE)
    for part, sign in zip(parts, signs.to(total).split(_ROWS_AT_ONCE), strict=True):
        total += (part.to(wide) * sign).sum(0)
    return total / math.sqrt(flat.numel() / _LENGTH)
