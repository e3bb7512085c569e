"""How a map is cut into programs. A map has ``samples`` x ``rows`` (pixels) x ``channels`` elements."""

import math
from dataclasses import dataclass

_MULTIPROCESSORS = 132  # the thresholds were measured on an H200
_WHOLE_GROUP_CHANNELS = 256


@dataclass(frozen=True)
class Launch:
    whole_groups: bool  # one launch in which a program owns a group; otherwise partial sums, merge and apply
    block_rows: int
    block_channels: int
    warps: int
    rows_per_split: int
    stages: int = 1  # of the software pipeline over rows
    unroll: int = 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def alignment(group_size: int) -> int:
    """The widest vector that never straddles two groups."""
    return math.gcd(group_size, 8)


def merge_blocks(splits: int, group_size: int) -> tuple[int, int]:
    block_channels = min(power_of_two(group_size), 128)
    return min(max(power_of_two(splits), 32), 4096 // block_channels), block_channels


def choose(samples: int, rows: int, channels: int, groups: int, channels_last: bool, backward: bool) -> Launch:
    group_size = channels // groups
    group_elements = rows * group_size
    fills_device = samples * groups >= _MULTIPROCESSORS * 0.9 and (group_size >= 16 or not channels_last)
    limit = 1 << 14 if not fills_device else 1 << 17 if backward else 1 << 16
    if group_elements <= limit and group_size <= _WHOLE_GROUP_CHANNELS:
        tile, warps = (2048, 4) if group_elements <= 1 << 12 else (4096, 8 if group_elements <= 1 << 14 else 16)
        block_channels = power_of_two(group_size)
        return Launch(True, min(tile // block_channels, power_of_two(rows)), block_channels, warps, rows)

    # Long loops want a pipeline; short ones cannot fill it, and want both of their loads in flight at once.
    is_long = samples * rows * channels > 1 << 23
    tile, waves = 4096, 4 if is_long or backward else 2
    if channels_last:
        block_channels = 128 if channels % 128 == 0 else min(power_of_two(channels), 64)
        block_rows = tile // block_channels
    else:
        block_rows = min(power_of_two(rows), 512)
        block_channels = tile // block_rows
    splits = max(waves * _MULTIPROCESSORS // (samples * ceil_div(channels, block_channels)), 1)
    rows_per_split = ceil_div(ceil_div(rows, splits), block_rows) * block_rows
    return Launch(False, block_rows, block_channels, 4, rows_per_split, *((3, 1) if is_long else (1, 2)))
