"""Is a result as close to eager's as eager is to itself, and would a wrong one have shown?

Eager's own rounding error is measured by running it again with its weights moved by one rounding step.
That works at every precision, keeps the dropout masks, and needs no more memory than eager does.

One such run misses a discontinuity half of the time: a ReLU's input that is zero but for rounding moves either across
zero or away from it. Two runs with opposite moves land on both sides, so their difference shows it.

Rounding error points anywhere, so little of it lies along the tensor itself. A wrong factor lies wholly along it. That
part of the difference, the *scale error*, therefore shows a fault that is smaller than the noise.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.verify.sketches import Sketch, Sketches, comparable

_CONCLUSIVE = 0.2  # a check has to show that no tensor is off by a larger share than this
_NOISE_FACTOR = 4.0
_DISCONTINUITY_FACTOR = 2.0  # others between the same two runs can cancel a part of the one that is looked for
_MIN_SCALE_ERROR = 0.1  # that is allowed: one run can be too quiet by luck, and the distance catches what is quiet
_FEW_ELEMENTS = 32
_NEGLIGIBLE = 0.1  # beside its sibling
_ONLY_NOISE = 0.7  # of its own size
_SIBLINGS = {"weight": "bias", "bias": "weight"}


class Findings(NamedTuple):
    fault: Reason | None = None  # the worst way in which the result is wrong
    doubt: Reason | None = None  # the worst way in which it could be wrong without showing


class _Gap(NamedTuple):
    """Between two versions of a tensor."""

    size: float  # the root mean square of the expected one
    distance: float
    scale_error: float = 0.0
    chance: float = 0.0  # the scale error that a difference like this has with random signs

    @classmethod
    def between(cls, got: Sketch, expected: Sketch) -> "_Gap":
        if (values := comparable(expected, got)) is None:
            return cls(cls.between(expected, expected).size, math.inf)
        wanted, off = values[0], values[1] - values[0]
        if not (energy := wanted.square().sum().item()):
            return cls(0.0, _rms(off))
        along = off * wanted
        return cls(_rms(wanted), _rms(off), abs(along.sum().item()) / energy, along.norm().item() / energy)


@dataclass(frozen=True)
class Noise:
    """What eager's own runs show of one group of tensors."""

    reference: Sketches
    rerun: Sketches
    opposed: Sequence[tuple[Sketches, Sketches]]
    step: float
    floor: float = 0.0

    def judge(self, actual: Sketches, expected: Sketches) -> Findings:
        faults: list[tuple[float, Reason]] = []
        doubts: list[tuple[float, Reason]] = []
        for name, got in actual.items():
            wanted = expected[name]
            if got is None or wanted is None:
                if got is not wanted:
                    return Findings(Code.MISSING_TENSOR(name) if got is None else Code.EXTRA_TENSOR(name))
            elif (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return Findings(Code.FORM_DIFFERS(name, *(f"{one.dtype} {list(one.shape)}" for one in (got, wanted))))
            else:
                self._judge_one(name, got, wanted, faults, doubts)
        return Findings(*(max(found, key=lambda each: each[0])[1] if found else None for found in (faults, doubts)))

    def _judge_one(
        self,
        name: str,
        got: Sketch,
        wanted: Sketch,
        faults: list[tuple[float, Reason]],
        doubts: list[tuple[float, Reason]],
    ) -> None:
        gap, is_rounded = _Gap.between(got, wanted), wanted.dtype.is_floating_point or wanted.dtype.is_complex
        own = self._gaps.get(name, _Gap(gap.size, 0.0))
        noise = max(own.distance, self._level * own.size, self._typical if got.shape.numel() < _FEW_ELEMENTS else 0.0)
        beside = self._zero_beside(name)
        allowed = _NOISE_FACTOR * noise + (self.step * (beside or own.size) + self.floor) * is_rounded
        pairs = list(self._pairs(name))
        allowed = max([allowed, *(_DISCONTINUITY_FACTOR * _distance_along(got, wanted, *pair) for pair in pairs)])
        if gap.distance > allowed:
            size = gap.size or 1.0
            excess = gap.distance / allowed if allowed else math.inf
            faults.append((excess, Code.VALUES_DIFFER(name, gap.distance / size, allowed / size)))
        if beside or not is_rounded or not got.shape.numel():
            return
        if not gap.size:
            doubts.append((0.0, Code.NOTHING_TO_COMPARE(name)))
            return
        level = own.distance / (own.size or gap.size)
        spread = max(own.scale_error, own.chance, level**2)  # noise that replaces signal also shrinks it
        if got.shape.numel() < _FEW_ELEMENTS:
            spread = max(spread, level / math.sqrt(got.shape.numel()))
        jumps = (_DISCONTINUITY_FACTOR * _Gap.between(*pair).scale_error for pair in pairs)
        scale = max([_MIN_SCALE_ERROR, _NOISE_FACTOR * spread + self.floor / gap.size, *jumps])
        if gap.scale_error > scale:
            faults.append((gap.scale_error / scale, Code.SCALE_DIFFERS(name, gap.scale_error, scale)))
            return
        # The program's own noise may have cancelled a part of its fault, but no more than the whole difference.
        share = gap.distance / gap.size
        possible = gap.scale_error + min(share, max(3 * gap.chance, 2 * own.scale_error) + share**2)
        if possible > _CONCLUSIVE:
            doubts.append((possible, Code.TOO_NOISY(name, share)))

    def _pairs(self, name: str) -> Iterator[tuple[Sketch, Sketch]]:
        for first, second in self.opposed:
            if (one := first.get(name)) and (other := second.get(name)):
                yield one, other

    @cached_property
    def _gaps(self) -> dict[str, _Gap]:
        return {name: _Gap.between(self.rerun.get(name) or one, one) for name, one in self.reference.items() if one}

    @cached_property
    def _level(self) -> float:
        """One tensor's noise can be small by luck, so none is held to less than the typical level."""
        gaps = self._gaps.values()
        levels = [gap.distance / gap.size for gap in gaps if gap.size and math.isfinite(gap.distance)]
        return statistics.median_low(levels or [0.0])

    @cached_property
    def _typical(self) -> float:
        return self._level * statistics.median([gap.size for gap in self._gaps.values()] or [0.0])

    def _zero_beside(self, name: str) -> float | None:
        """For a gradient that is zero in exact arithmetic, as a bias's before a norm is: the size of its sibling's."""
        layer, _, kind = name.rpartition(".")
        own, sibling = self._gaps.get(name), self._gaps.get(f"{layer}.{_SIBLINGS.get(kind)}")
        if own is None or sibling is None:
            return None
        is_negligible = own.size < min(
            _NEGLIGIBLE * sibling.size, _NOISE_FACTOR * own.distance + self.step * sibling.size
        )
        # Amplified rounding would have reached the weight's gradient too.
        is_only_noise = (
            kind == "bias" and own.distance > _ONLY_NOISE * own.size and sibling.distance < _CONCLUSIVE * sibling.size
        )
        return sibling.size if is_negligible or is_only_noise else None


def relative_difference(actual: Sketches, reference: Sketches) -> float:
    """Over all the tensors together, so that one that is only rounding error does not speak for the rest."""
    gaps = [_Gap.between(got, expected) for name, got in actual.items() if got and (expected := reference[name])]
    size = math.hypot(*(gap.size for gap in gaps))
    return math.hypot(*(gap.distance for gap in gaps)) / size if size else 0.0


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item() if values.numel() else 0.0


def _distance_along(got: Sketch, expected: Sketch, first: Sketch, second: Sketch) -> float:
    """How far apart two runs are in the direction in which ``got`` is off. So they excuse no other fault."""
    if (values := comparable(expected, got, first, second)) is None:
        return 0.0
    off, apart = values[1] - values[0], values[2] - values[3]
    return abs((off * apart).mean().item()) / size if (size := _rms(off)) else 0.0
