"""Appends many steps to a TensorBoard event file at once.

TensorBoard's own writer reopens the file for each scalar and sums each byte in Python.
"""

import struct
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import CRC_TABLE


def append(path: str, rows: Sequence[tuple[int, dict[str, float]]]) -> None:
    now, events = time.time(), []
    for step, scalars in rows:
        event = Event(wall_time=now, step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        events.append(event.SerializeToString())
    lengths = [struct.pack("<Q", len(event)) for event in events]
    records = zip(lengths, _checksums(lengths), events, _checksums(events), strict=True)
    with open(path, "ab") as file:
        file.write(b"".join(map(b"".join, records)))


def _checksums(messages: list[bytes]) -> list[bytes]:
    """Masked CRC-32C. It is linear, so each byte's share depends only on its distance from the end."""
    width = max(map(len, messages))
    # The register starts as all ones, which is the same as inverting the first four bytes.
    padded = np.frombuffer(b"".join(each.rjust(width, b"\0") for each in messages), np.uint8).reshape(-1, width).copy()
    starts = width - np.array([len(each) for each in messages])
    padded[np.arange(len(messages))[:, None], starts[:, None] + np.arange(4)] ^= 0xFF
    sums = ~np.bitwise_xor.reduce(_shares(width)[np.arange(width), padded], axis=1)
    masked = (((sums >> 15) | (sums << 17)) + np.uint32(0xA282EAD8)).astype("<u4").tobytes()
    return [masked[start : start + 4] for start in range(0, len(masked), 4)]


@cache
def _shares(width: int) -> Any:
    """By position and by the byte's value."""
    rows = [np.array(CRC_TABLE, np.uint32)]
    while len(rows) < width:
        rows.append(rows[0][rows[-1] & 0xFF] ^ (rows[-1] >> 8))
    return np.stack(rows[::-1])
