"""How a map is cut into programs. A map has ``samples`` x ``rows`` (pixels) x ``channels`` elements."""

import math
from dataclasses import dataclass

_PROGRAMS = 1056  # eight for each multiprocessor of an H100
_WHOLE_GROUP_ELEMENTS = 1 << 15
_WHOLE_GROUP_CHANNELS = 256


@dataclass(frozen=True)
class Launch:
    whole_groups: bool  # one launch in which a program owns a group; otherwise partial sums, merge and apply
    block_rows: int
    block_channels: int
    warps: int
    rows_per_split: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def alignment(group_size: int) -> int:
    """The widest vector that never straddles two groups."""
    return math.gcd(group_size, 8)


def merge_blocks(splits: int, group_size: int) -> tuple[int, int]:
    block_channels = min(power_of_two(group_size), 128)
    return (32 if splits <= 32 else 2048 // block_channels), block_channels


def choose(samples: int, rows: int, channels: int, groups: int, channels_last: bool, backward: bool) -> Launch:
    group_size = channels // groups
    if rows * group_size <= _WHOLE_GROUP_ELEMENTS and group_size <= _WHOLE_GROUP_CHANNELS:
        block_channels = power_of_two(group_size)
        return Launch(True, min(4096 // block_channels, power_of_two(rows)), block_channels, 8, rows)
    tile = 2048 if backward else 4096
    if channels_last:
        block_channels = 128 if channels % 128 == 0 else min(power_of_two(channels), 64)
        block_rows = tile // block_channels
    else:
        block_rows = min(power_of_two(rows), 512)
        block_channels = tile // block_rows
    splits = ceil_div(_PROGRAMS, samples * ceil_div(channels, block_channels))
    return Launch(False, block_rows, block_channels, 4, ceil_div(ceil_div(rows, splits), block_rows) * block_rows)
