"""Jumps between neighbours in a sweep that the change in work does not explain."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from lightning_fastpath.bench.stats import noise
from lightning_fastpath.bench.stats.kernel_names import KernelChange, ranked_changes
from lightning_fastpath.runs import Measurement, Run

THRESHOLD = 0.10


@dataclass(frozen=True)
class Cliff:
    before: Measurement
    after: Measurement
    change: noise.Change  # of the time per sample
    kernels: list[KernelChange]  # per sample


def curves(run: Run) -> dict[str, list[Measurement]]:
    found: dict[str, list[Measurement]] = {}
    for point in sorted(run.variants, key=lambda each: each.value or 0):
        if point.value and point.step_ms:
            found.setdefault(point.name, []).append(point)
    return found


def samples(run: Run, point: Measurement) -> float:
    """A batch of unknown size counts as one sample, unless its size is what the sweep sets."""
    return max(point.samples_per_step or (point.value if run.swept == "batch_size" else None) or 1, 1)


def find_cliffs(run: Run) -> Iterator[Cliff]:
    for points in curves(run).values():
        for before, after in pairwise(points):
            if (per_step := noise.change(before, after, same_run=True)) is None:
                continue
            scales = 1 / samples(run, before), 1 / samples(run, after)
            change = per_step.scaled(scales[1] / scales[0])
            least, most = _expected(run.swept, (after.value or 1) / (before.value or 1))
            rises = change.low > most and change.ratio > most * (1 + THRESHOLD)
            falls = change.high < least and change.ratio < least / (1 + THRESHOLD)
            if rises or falls:
                yield Cliff(before, after, change, ranked_changes(before.kernels, after.kernels, rises, scales))


def _expected(swept: str | None, growth: float) -> tuple[float, float]:
    """Time per sample may grow with an image's area, and may shrink in proportion to batch size or threads."""
    return (1.0, growth**2) if swept == "image_size" else (1 / growth, 1.0)
