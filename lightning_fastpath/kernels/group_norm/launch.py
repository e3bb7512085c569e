"""How a map of ``samples`` x ``rows`` (pixels) x ``channels`` elements is cut into programs.

A *band* is some whole groups side by side. A program takes one band of one sample, for one *split* of the rows.
A group that is wider than a tile is also cut into *pieces*. The programs that share a band are its *parts*.
With one part, one launch does everything. Otherwise a first launch leaves partial results for the second.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

_MULTIPROCESSORS = 132  # the thresholds were measured on Hopper
_MAX_TILE_CHANNELS = 256
_PARTIALS_TILE = 512


class Tile(NamedTuple):
    """All that a kernel is compiled for."""

    rows: int
    channels: int
    groups: int
    parts: int  # partial results that are read at once
    align: int  # channels that are always loaded together
    channels_last: bool
    on_chip: bool  # one tile holds the band, which is then read only once
    wide: bool  # a sample needs 64-bit offsets
    stages: int  # of the software pipeline over rows
    unroll: int


class Shape(NamedTuple):
    samples: int
    rows: int
    channels: int
    groups: int
    channels_last: bool

    @property
    def group_size(self) -> int:
        return self.channels // self.groups


@dataclass(frozen=True)
class Launch:
    tile: Tile
    sizes: tuple[int, ...]  # the kernels' arguments from S to rows_per_split
    programs: int
    warps: int
    splits: int
    parts: int
    merges: bool  # there are so many parts that a launch of its own joins them


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def cut(shape: Shape, band_groups: int, elements: int, warps: int, splits: int, stages: int, unroll: int) -> Launch:
    """``elements`` is the size of a tile."""
    band = band_groups * shape.group_size
    channels = min(power_of_two(band), _MAX_TILE_CHANNELS)
    pieces, groups = ceil_div(band, channels), power_of_two(band_groups)
    rows = min(max(elements // channels, 1), power_of_two(shape.rows))
    rows_per_split = ceil_div(ceil_div(shape.rows, splits), rows) * rows
    splits = ceil_div(shape.rows, rows_per_split)
    parts, align = splits * pieces, math.gcd(band, shape.channels, 8)
    on_chip = parts == 1 and rows >= shape.rows
    wide = (shape.rows + rows) * (shape.channels + channels) >= 1 << 31
    loop = (1, 1) if on_chip else (stages, unroll)
    at_once = max(_PARTIALS_TILE // groups, 1)
    return Launch(
        Tile(rows, channels, groups, at_once, align, shape.channels_last, on_chip, wide, *loop),
        (shape.rows, shape.channels // align, shape.groups, shape.group_size, band // align, pieces, rows_per_split),
        shape.samples * parts * ceil_div(shape.groups, band_groups),
        warps,
        splits,
        parts,
        parts > 2 * at_once,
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
    group_elements = shape.rows * shape.group_size
    fills_device = shape.samples * shape.groups >= _MULTIPROCESSORS * 0.9
    if group_elements <= (1 << 15 if fills_device else 1 << 14) and shape.group_size <= _MAX_TILE_CHANNELS:
        return cut(shape, 1, 8192, 8, 1, 1, 1)
    band = band_of(shape, 128) if shape.channels_last else 1
    splits = max(4 * _MULTIPROCESSORS // (shape.samples * ceil_div(shape.groups, band)), 1)
    return cut(shape, band, 4096, 4, splits, 3, 1)
