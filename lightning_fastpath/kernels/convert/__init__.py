"""Copies many tensors at fixed addresses into new ones, of another dtype or layout, in a few launches."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_fastpath import kernels
from lightning_fastpath._compat.tensors import foreach_copy_

ROWS, TAPS = 256, 16  # a program moves so many rows of a filter, or ROWS * TAPS elements of anything else
VECTOR = 8
_ALIGNMENT = 128
_FEWEST = 3
_MAX_BUFFER = 1 << 26  # elements; one huge buffer could not reuse the allocator's smaller blocks


@dataclass(eq=False)
class _Batch:
    """Tensors that share one launch and one output buffer."""

    like_source: Tensor
    dtype: torch.dtype
    to_channels_last: bool
    rows: list[list[int]] = field(default_factory=list)
    places: list[tuple[int, torch.Size, tuple[int, ...], int]] = field(default_factory=list)
    programs: list[int] = field(default_factory=list)
    size: int = 0

    def add(self, index: int, source: Tensor, target: Tensor, taps: int) -> None:
        channels = source.shape[1] if taps > 1 else 0
        numbers = (self.size, source.numel() // taps, channels)
        self.rows.append([source.data_ptr(), *(n // VECTOR for n in numbers), sum(self.programs), taps])
        self.programs.append(math.ceil(source.numel() / (ROWS * (taps if taps > 1 else TAPS))))
        self.places.append((index, target.shape, target.stride(), self.size))
        self.size += math.ceil(source.numel() / _ALIGNMENT) * _ALIGNMENT


class Converter:
    """Each result has the dtype and strides of its target, which may be a meta tensor."""

    def __init__(self, sources: Sequence[Tensor], targets: Sequence[Tensor], use_kernel: bool) -> None:
        self._sources, self._targets = [source.detach() for source in sources], targets
        self._one_by_one: list[int] = []
        batches: list[_Batch] = []
        filling: dict[tuple[object, ...], _Batch] = {}
        for index, (source, target) in enumerate(zip(self._sources, targets, strict=True)):
            if not use_kernel or (taps := taps_to_swap(source, target)) is None:
                self._one_by_one.append(index)
                continue
            # A plain copy is the same in both directions, and joins the launch of its dtypes.
            to_channels_last = source.is_contiguous() if taps > 1 else source.itemsize > target.itemsize
            key = (source.dtype, target.dtype, to_channels_last)
            if key not in filling or filling[key].size >= _MAX_BUFFER:
                batches.append(_Batch(source, target.dtype, to_channels_last))
                filling[key] = batches[-1]
            filling[key].add(index, source, target, taps)
        # Launching our kernel takes the host as long as several of torch's copies.
        for batch in [each for each in batches if len(each.rows) < _FEWEST and all(row[-1] == 1 for row in each.rows)]:
            batches.remove(batch)
            self._one_by_one += [index for index, *_ in batch.places]
        self._launches = [(batch, *_tables(batch)) for batch in batches]
        alike: dict[tuple[object, ...], list[tuple[int, Tensor]]] = {}  # what torch can copy in one launch
        for place, index in enumerate(self._one_by_one, len(batches)):
            source, target = self._sources[index], targets[index]
            kind = (source.dtype, target.dtype, source.device, source.stride() == target.stride())
            alike.setdefault(kind, []).append((place, source))
        self._groups = [tuple(zip(*pairs, strict=True)) for pairs in alike.values()]

    def __call__(self) -> list[Tensor]:
        if not self._sources:  # as for the inputs of most regions, which get no gradient
            return []
        buffers = self.allocate()
        self.refill(buffers)
        return self.results(buffers)

    @property
    def layout(self) -> Hashable:
        """Converters with the same one can fill each other's buffers."""
        forms = tuple((each.shape, each.stride(), each.dtype) for each in self._targets)
        return forms, tuple(tuple(batch.places) for batch, _, _ in self._launches), tuple(self._one_by_one)

    def allocate(self) -> list[Tensor]:
        """One buffer for each launch, then one for each tensor that is copied alone."""
        shared = [table.new_empty(batch.size, dtype=batch.dtype) for batch, table, _ in self._launches]
        # Not `empty_like`, which runs a hundred lines of Python for a meta tensor.
        pairs = [(self._sources[index], self._targets[index]) for index in self._one_by_one]
        return shared + [each.new_empty_strided(like.shape, like.stride(), dtype=like.dtype) for each, like in pairs]

    def refill(self, buffers: Sequence[Tensor]) -> None:
        for (batch, table, owners), buffer in zip(self._launches, buffers, strict=False):
            from lightning_fastpath.kernels.convert import kernel

            with torch.cuda.device_of(buffer):
                kernel.convert_many[(len(owners),)](
                    table,
                    owners,
                    batch.like_source,
                    buffer,
                    batch.to_channels_last,
                    ROWS,
                    TAPS,
                    VECTOR,
                    enable_fp_fusion=True,
                )
        for places, sources in self._groups:
            if len(places) == 1:
                buffers[places[0]].copy_(sources[0])
            else:
                foreach_copy_([buffers[place] for place in places], sources)

    def results(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        results = list(self._sources)
        for (batch, _, _), buffer in zip(self._launches, buffers, strict=False):
            for index, shape, strides, offset in batch.places:
                results[index] = buffer.as_strided(shape, strides, offset)
        for index, buffer in zip(self._one_by_one, buffers[len(self._launches) :], strict=True):
            results[index] = buffer.detach()
        return results


def taps_to_swap(source: Tensor, target: Tensor) -> int | None:
    """1 for a plain copy, a filter's size for a change to or from channels-last, None if the kernel cannot do it."""
    typed = source.dtype in kernels.DTYPES and target.dtype in kernels.DTYPES
    if not typed or not source.numel() or source.numel() % VECTOR or source.storage_offset() % VECTOR:
        return None
    if source.is_contiguous() and target.is_contiguous():
        return 1
    if source.dim() != 4 or source.shape[1] % VECTOR or source.shape[2:].numel() > TAPS:
        return None
    channels_last = [tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (source, target)]
    if all(channels_last):
        return 1
    swaps = any(channels_last) and (source.is_contiguous() or target.is_contiguous())
    return source.shape[2:].numel() if swaps else None


def _tables(batch: _Batch) -> tuple[Tensor, Tensor]:
    device = batch.like_source.device
    owners = torch.repeat_interleave(torch.tensor(batch.programs, device="cpu"))
    return torch.tensor(batch.rows, dtype=torch.int64, device=device), owners.to(device, torch.int32)
