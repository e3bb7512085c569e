"""Keeps 16-bit copies of many fp32 tensors up to date, in one launch and without waiting for the device.

Each chunk of a source is read and hashed, and is cast again only if its hash has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Mirror:
    source: Tensor
    cast: Tensor  # contiguous, or channels-last
    hashes: Tensor

    @classmethod
    def of(cls, source: Tensor, cast: Tensor) -> "Mirror":
        return cls(source, cast, torch.zeros(-(-source.numel() // CHUNK), dtype=torch.int64, device=source.device))


def can_mirror(source: Tensor) -> bool:
    return source.dtype == torch.float32 and source.is_contiguous() and int(source.storage_offset()) % 4 == 0


class Recaster:
    def __init__(self, mirrors: Sequence[Mirror]) -> None:
        self._mirrors = mirrors  # the table holds only their addresses
        rows, chunks = [], 0
        for mirror in mirrors:
            source = mirror.source
            taps, channels = (1, 1) if mirror.cast.is_contiguous() else (source.shape[2:].numel(), source.shape[1])
            addresses = [tensor.data_ptr() for tensor in (source, mirror.cast, mirror.hashes)]
            rows.append([*addresses, source.numel(), chunks, taps, channels])
            chunks += len(mirror.hashes)
        device = mirrors[0].source.device
        self._table = torch.tensor(rows, dtype=torch.int64, device=device)
        counts = torch.tensor([len(mirror.hashes) for mirror in mirrors])
        self._owners = torch.repeat_interleave(counts).to(device, torch.int32)

    def __call__(self) -> None:
        from lightning_fastpath.kernels.recast import kernel

        with torch.cuda.device_of(self._table):
            kernel.recast_changed[(len(self._owners),)](
                self._table, self._owners, self._mirrors[0].cast, CHUNK, enable_fp_fusion=True
            )
