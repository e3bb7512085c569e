"""The batches of a fit. They are made on the device and outside the rounds, so that no loader is timed."""

import itertools
from collections import deque
from collections.abc import Iterator

import torch

from benchmarks.base import Batch, Workload
from lightning_fastpath.metrics.timing import synchronized_time

WARM_UP_PASSES = 5  # over batches whose sizes vary, so that graphs for each are in place


def warm_up_steps(workload: Workload) -> int:
    return workload.batches * (WARM_UP_PASSES if workload.varies else 1)


def batches_of(workload: Workload, device: torch.device) -> Iterator[Batch]:
    """Without end, and the same in every process."""
    if workload.recurs:
        return itertools.cycle(_seeded(workload, device, workload.batches, seed=1))
    return NewBatches(workload, device)


class NewBatches(Iterator[Batch]):
    """Never the same batch twice. Those of a round do not depend on how many steps a peer took to warm up."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._warm_up_seeds, self._round_seeds = itertools.count(1, 2), itertools.count(2, 2)
        self._ready: deque[Batch] = deque()
        self.seconds = 0.0  # that it has taken to make them

    def __next__(self) -> Batch:
        if not self._ready:
            self._prepare(warm_up_steps(self._workload), next(self._warm_up_seeds))
        return self._ready.popleft()

    def start_round(self) -> None:
        seed = next(self._round_seeds)
        self._prepare(self._workload.batches + 1, seed)  # a round starts with a step that is not timed
        torch.default_generator.manual_seed(seed)  # so that layer drop leaves every peer the same work

    def _prepare(self, count: int, seed: int) -> None:
        self._ready.clear()
        began = synchronized_time(self._device)
        self._ready += _seeded(self._workload, self._device, count, seed)
        self.seconds += synchronized_time(self._device) - began


def _seeded(workload: Workload, device: torch.device, count: int, seed: int) -> list[Batch]:
    """Leaves the random state of the training as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return [workload.make_batch() for _ in range(count)]
