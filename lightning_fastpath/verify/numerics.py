"""Is a result as close to eager's as eager is to itself?

Eager's own rounding error is measured by running it again with its weights moved by one rounding step.
That works at every precision, keeps the dropout masks, and needs no more memory than eager does.

One such run misses a discontinuity half of the time: a ReLU's input that is zero but for rounding moves either across
zero or away from it. Two runs with opposite moves land on both sides, so their difference shows it.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_fastpath.core.reasons import Code, Reason

Weight = TypeVar("Weight", bound=Tensor)

_SAMPLE = 1 << 14
_NUDGED_BYTES = 64 << 20
_NOISE_FACTOR = 4.0
_DISCONTINUITY_FACTOR = 2.0  # others between the same two runs can cancel a part of the one that is looked for
_FEW_ELEMENTS = 32
# Wide types are limited by the order of long sums, not by their last bit.
_MIN_STEP = {torch.float32: 1e-5, torch.float64: 1e-12}
_TF32_STEP = 2.0**-10
_FP16_UNDERFLOW = 2.0**-20  # what a sum can lose whose terms are each too small for fp16


@dataclass(frozen=True)
class Sketch:
    """Enough of a tensor to compare it, so that no second set of gradients has to be kept."""

    sample: Tensor
    norm: float  # of all elements: it shows a fault that the sample misses
    shape: torch.Size
    dtype: torch.dtype


Sketches = Mapping[str, Sketch | None]


def sketch(tensor: Tensor | None) -> Sketch | None:
    if tensor is None:
        return None
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    flat = real.reshape(-1)
    stride = max(flat.numel() // _SAMPLE, 1)
    while math.gcd(stride, flat.numel()) > 1 and stride > 1:  # so that the sample visits every column
        stride += 1
    wide = torch.float64 if real.dtype == torch.float64 else torch.float32
    norm = torch.linalg.vector_norm(flat, dtype=wide).item() if real.is_floating_point() else 0.0
    return Sketch(flat[::stride].to("cpu", torch.float64, copy=True), norm, tensor.shape, tensor.dtype)


def rounding_step(dtypes: set[torch.dtype], tf32: bool) -> float:
    """The relative spacing of the coarsest of the types that a region computes in."""
    steps = [_MIN_STEP.get(dtype, torch.finfo(dtype).eps) for dtype in dtypes if dtype.is_floating_point]
    if tf32 and torch.float32 in dtypes:
        steps.append(_TF32_STEP)
    return max(steps, default=_MIN_STEP[torch.float32])


def underflow(dtypes: set[torch.dtype]) -> float:
    """Eager flushes tiny fp16 values to zero where a compiler keeps them in fp32."""
    return _FP16_UNDERFLOW if torch.float16 in dtypes else 0.0


def nudged(parameters: Sequence[Weight], step: float, draw: int) -> list[tuple[Weight, Tensor]]:
    """Copies of the smallest weights, each element moved by up to half a step. Later roundings all fall anew.

    The same draw with a negative step makes the opposite moves.
    """
    copies, budget = [], _NUDGED_BYTES
    for index, parameter in enumerate(sorted(parameters, key=Tensor.numel)):
        budget -= parameter.nbytes
        if budget < 0:
            break
        if parameter.is_floating_point():
            generator = torch.Generator(parameter.device).manual_seed(draw * len(parameters) + index)
            factor = torch.rand(parameter.shape, generator=generator, device=parameter.device, dtype=torch.float64)
            moved = torch.empty_like(parameter).copy_(parameter.detach() * (1 + (factor - 0.5) * step))
            copies.append((parameter, moved))
    return copies


def disagreement(
    actual: Sketches,
    reference: Sketches,
    rerun: Sketches,
    opposed: Sequence[tuple[Sketches, Sketches]],
    step: float,
    floor: float = 0.0,
) -> Reason | None:
    """The worst way in which ``actual`` is further from ``reference`` than the other runs of eager explain, or None."""
    if actual.keys() != reference.keys():
        return Code.OTHER_TENSORS()
    pairs = {name: (expected, rerun[name]) for name, expected in reference.items() if expected is not None}
    noises = {name: _distance(again or expected, expected) for name, (expected, again) in pairs.items()}
    sizes = {name: _rms(expected.sample) for name, (expected, _) in pairs.items()}
    # One tensor's noise can be small by luck, so none is held to less than the typical level.
    levels = [noises[name] / size for name, size in sizes.items() if size and math.isfinite(noises[name])]
    level = statistics.median_low(levels or [0.0])
    typical_noise = level * statistics.median(sizes.values() or [0.0])

    worst, worst_excess = None, 1.0
    for name, got in actual.items():
        expected = reference[name]
        if got is None or expected is None:
            if got is not expected:
                return Code.MISSING_TENSOR(name) if got is None else Code.EXTRA_TENSOR(name)
            continue
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return Code.FORM_DIFFERS(name, *(f"{each.dtype} {list(each.shape)}" for each in (got, expected)))
        noise = max(noises[name], level * sizes[name], typical_noise if got.shape.numel() < _FEW_ELEMENTS else 0.0)
        allowed = _NOISE_FACTOR * noise + (step * sizes[name] + floor if expected.dtype.is_floating_point else 0.0)
        for first, second in opposed:
            allowed = max(
                allowed, _DISCONTINUITY_FACTOR * _distance_along(got, expected, first.get(name), second.get(name))
            )
        distance = _distance(got, expected)
        if distance > allowed * worst_excess:
            worst_excess = distance / allowed if allowed else math.inf
            scale = sizes[name] or 1.0
            worst = Code.VALUES_DIFFER(name, distance / scale, allowed / scale)
    return worst


def relative_difference(actual: Sketches, reference: Sketches) -> float:
    """Over all the tensors together, so that one that is only rounding error does not speak for the rest."""
    pairs = [(got, expected) for name, got in actual.items() if got and (expected := reference[name])]
    size = math.hypot(*(_rms(expected.sample) for _, expected in pairs))
    return math.hypot(*(_distance(*pair) for pair in pairs)) / size if size else 0.0


def _rms(values: Tensor) -> float:
    finite = values[values.isfinite()]
    return finite.square().mean().sqrt().item() if finite.numel() else 0.0


def _distance(got: Sketch, expected: Sketch) -> float:
    """The root-mean-square difference. Where eager itself overflows, anything goes."""
    if got.shape != expected.shape:
        return math.inf
    difference = (got.sample - expected.sample)[expected.sample.isfinite()]
    norms = abs(got.norm - expected.norm) if math.isfinite(expected.norm) else 0.0
    if not difference.isfinite().all() or not math.isfinite(norms):
        return math.inf
    return max(_rms(difference), norms / math.sqrt(max(expected.shape.numel(), 1)))


def _distance_along(got: Sketch, expected: Sketch, first: Sketch | None, second: Sketch | None) -> float:
    """How far apart two runs are in the direction in which ``got`` is off. So they excuse no other fault."""
    if first is None or second is None or not first.shape == second.shape == expected.shape:
        return 0.0
    finite = expected.sample.isfinite()
    off, apart = (got.sample - expected.sample)[finite], (first.sample - second.sample)[finite]
    size = _rms(off)
    along = abs((off * apart).mean().item()) / size if size else 0.0
    norms = abs(first.norm - second.norm) / math.sqrt(max(expected.shape.numel(), 1))
    return max((each for each in (along, norms) if math.isfinite(each)), default=0.0)
