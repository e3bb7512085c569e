"""How a map of ``samples`` x ``rows`` (pixels) x ``channels`` elements is cut into programs.

A *band* is some whole groups side by side. A program takes one band of one sample, for one *split* of the rows.
A group that is wider than a tile is also cut into *pieces*. The programs that share a band are its *parts*.
With one part, one launch does everything. Otherwise a first launch leaves partial results for the second.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

_MULTIPROCESSORS = 132  # the thresholds were measured on an H200
_MAX_TILE_CHANNELS = 256
_PARTIALS_TILE = 512


class Tile(NamedTuple):
    """All that a kernel is compiled for."""

    rows: int
    channels: int
    groups: int
    group_channels: int  # padded, where a tile has several groups
    parts: int  # partial results that are read at once
    align: int  # channels that are always loaded together
    channels_last: bool
    on_chip: bool  # registers hold the group, which is then read only once
    wide: bool  # a sample needs 64-bit offsets
    stages: int  # of the software pipeline over rows
    fold: int  # rows that each thread holds
    tail: int  # channels in a second, narrower tile
    early: bool  # a launch may begin while the one before it ends, as it can from Hopper on


class Shape(NamedTuple):
    samples: int
    rows: int
    channels: int
    groups: int
    channels_last: bool
    early: bool = False

    @property
    def group_size(self) -> int:
        return self.channels // self.groups

    @property
    def elements(self) -> int:
        return self.samples * self.rows * self.channels


@dataclass(frozen=True)
class Launch:
    tile: Tile
    sizes: tuple[int, ...]  # the kernels' arguments from S to rows_per_split
    programs: int
    warps: int
    registers: int | None  # a thread's limit, so that enough programs fit on a multiprocessor
    splits: int
    parts: int
    merges: bool  # there are so many parts that a launch of its own joins them

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, **({"maxnreg": self.registers} if self.registers else {})}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def cut(
    shape: Shape,
    backward: bool,
    band_groups: int,
    elements: int,
    warps: int,
    splits: int,
    stages: int,
    registers: int | None = None,
) -> Launch:
    """``elements`` is the size of a tile."""
    band = band_groups * shape.group_size
    channels, tail = power_of_two(band if band_groups > 1 else min(band, _MAX_TILE_CHANNELS)), 0
    pieces, groups = ceil_div(band, channels), power_of_two(band_groups)
    rows = min(max(elements // channels, 1), power_of_two(shape.rows))
    rows_per_split = ceil_div(ceil_div(shape.rows, splits), rows) * rows
    splits = ceil_div(shape.rows, rows_per_split)
    parts, align = splits * pieces, math.gcd(band, shape.channels, 8)
    on_chip = parts == 1 and rows >= shape.rows and band_groups == 1
    if on_chip and not backward and band <= channels * 3 // 4:
        channels, tail = channels // 2, power_of_two(band - channels // 2)
    fold = min(max(rows * channels // (32 * warps * align), 1), rows) if shape.channels_last else 1
    wide = (shape.rows + rows) * (shape.channels + 2 * channels) >= 1 << 31
    at_once = max(_PARTIALS_TILE // groups, 1)
    layout = (align, shape.channels_last, on_chip, wide, 1 if on_chip else stages, fold, tail, shape.early)
    return Launch(
        Tile(rows, channels, groups, power_of_two(shape.group_size) if groups > 1 else 0, at_once, *layout),
        (shape.rows, shape.channels // align, shape.groups, shape.group_size, band // align, pieces, rows_per_split),
        shape.samples * parts * ceil_div(shape.groups, band_groups),
        warps,
        registers,
        splits,
        parts,
        parts > 4 * at_once,
    )


def band_of(shape: Shape, width: int) -> int:
    """The number of groups, within ``width`` channels, that gives the widest loads and then the least padding."""

    def merit(groups: int) -> tuple[int, ...]:
        band = groups * shape.group_size
        padded = ceil_div(shape.groups, groups) * power_of_two(band)
        return math.gcd(band, shape.channels, 8), power_of_two(band), -padded, -groups

    return max(range(1, max(min(width // shape.group_size, shape.groups, 32), 1) + 1), key=merit)


@lru_cache(maxsize=1024)
def choose(shape: Shape, backward: bool) -> Launch:
    return _one_launch(shape, backward) or _two_launches(shape, backward)


def _one_launch(shape: Shape, backward: bool) -> Launch | None:
    """A program for each group, if a group is small and its rows are wide enough to be read efficiently."""
    size, programs = shape.group_size, shape.samples * shape.groups
    padded = power_of_two(shape.rows) * power_of_two(size)
    if size > _MAX_TILE_CHANNELS or (shape.channels_last and size < 16 and shape.elements > 1 << 20):
        return None
    if padded > 1 << 14:
        fills_device = not shape.channels_last and programs >= 1.5 * _MULTIPROCESSORS and padded <= 1 << 16
        return cut(shape, backward, 1, 4096, 8 if backward else 4, 1, 3) if fills_device else None
    is_aligned = size % 8 == 0 if shape.channels_last else shape.rows % 16 == 0  # narrow loads need more registers
    if not backward:
        # With a short tail, three programs fit where two did.
        is_lean = is_aligned and shape.channels_last and padded == 1 << 14 and size <= power_of_two(size) * 5 // 8
        warps = min(max(padded // (2048 if is_aligned else 512), 1), 16)
        return cut(shape, backward, 1, padded, warps, 1, 1, 80 if is_lean else None)
    if padded <= 4096 or programs <= _MULTIPROCESSORS:
        return cut(shape, backward, 1, padded, min(max(padded // (1024 if is_aligned else 512), 1), 8), 1, 1)
    return cut(shape, backward, 1, padded // 8, padded // 4096, 1, 3)  # two inputs on chip would leave too few programs


def _two_launches(shape: Shape, backward: bool) -> Launch:
    """A few programs for each multiprocessor, which all run at once."""
    band = 1
    if not shape.channels_last:
        tile, warps, stages, each = 4096, 4, 3, 8
    elif shape.elements <= 1 << 23:
        band, tile, warps, stages, each = (
            band_of(shape, 64),
            4096,
            4,
            3,
            4 if backward and shape.elements > 1 << 22 else 2,
        )
    else:
        band = _band_of_large_map(shape)
        tile, warps, stages, each = (2048, 4, 3, 4) if backward else (2048, 4, 5, 3)
        if backward and shape.elements > 1 << 25:
            tile, warps, each = 4096, 8, 2
    programs_a_split = shape.samples * ceil_div(shape.groups, band) * ceil_div(shape.group_size, _MAX_TILE_CHANNELS)
    return cut(shape, backward, band, tile, warps, max(each * _MULTIPROCESSORS // programs_a_split, 1), stages)


def _band_of_large_map(shape: Shape) -> int:
    if shape.group_size == power_of_two(shape.group_size):
        return band_of(shape, 128 if shape.elements > 1 << 25 else 64)
    # Bands that end inside a cache line cost a tenth. Whole rows avoid that, where they fill a tile well.
    widest = band_of(shape, 1024)
    padded = ceil_div(shape.groups, widest) * power_of_two(widest * shape.group_size)
    return widest if shape.channels >= 0.9 * padded else band_of(shape, 128)
