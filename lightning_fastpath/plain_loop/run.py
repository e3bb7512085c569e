"""Times a loop's steps by the calls of a module and the updates of its optimizer, and drives a session with them."""

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_fastpath._compat.autograd import in_backward
from lightning_fastpath._compat.cuda import is_on_side_stream
from lightning_fastpath.config import Options
from lightning_fastpath.core.ranks import rank, world_size
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.metrics.batches import Load, load_of
from lightning_fastpath.metrics.environment import local_world_size
from lightning_fastpath.metrics.scalars import scalars_of
from lightning_fastpath.metrics.timing import SECONDS_BETWEEN_READINGS, StepClock, StepTime, peak_memory_gib
from lightning_fastpath.plain_loop.updates import Updates
from lightning_fastpath.report import Report
from lightning_fastpath.session import Loop, Session

Log = Callable[[dict[str, float], int], object]  # takes a step's scalars and its number

_MAX_CALLS = 1024  # that are marked in one step. Without an optimizer no step ends
_runs: weakref.WeakSet["Run"] = weakref.WeakSet()
_events = itertools.count(1)


@dataclass(frozen=True)
class Wishes:
    options: Options
    log: Log | None = None
    is_on_all_ranks: bool = False  # so that they can ask each other


class Run:
    """A step lasts from one update to the next. All before its first call counts as the wait for data."""

    def __init__(self, module: nn.Module, device: torch.device, entry_points: Sequence[str], wishes: Wishes) -> None:
        self._module, self.device, self._wishes, self._ranks = module, device, wishes, world_size()
        self._is_alone = self._ranks > 1 and not wishes.is_on_all_ranks
        self._clock = StepClock(device)
        self._updates: Updates | None = None
        self._load: Load | None = None  # of the call whose batch has not ended
        self._steps = self._calls = 0  # the calls are those of this step
        self.last_call = self._last_update = 0  # places in the order of all runs' events
        self._next_reading, self._is_announced = 0.0, False
        loop = Loop(
            clock=self._clock,
            ranks=self._ranks,
            local_ranks=local_world_size(),
            entry_points=entry_points,
            plan_folder=Path(),
            closes=False,  # nothing tells when the loop ends
            say=_say,
            why_untimed=Code.RANKS_UNASKED() if self._is_alone else None,
            is_disturbed=self._has_busy_neighbour,
        )
        self.session = Session(module, wishes.options, device, loop)
        if wishes.log and not rank():
            self._clock.subscribe(partial(self._log, wishes.log))
        _runs.add(self)

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._can_mark() or in_backward():  # a checkpoint repeats the call there
            return
        if not torch.is_grad_enabled():
            if self._load is None and self._steps and not self._module.training:
                self._clock.pause("validation")
            return
        self._updates = self._updates or Updates(self._module, self._note_update)
        self._updates.note_call()
        self._calls, self.last_call = self._calls + 1, next(_events)
        if self._calls <= _MAX_CALLS:
            self._end_batch()
            self._clock.batch_begins()
            self._load = load_of(kwargs if "input_ids" in kwargs else args[0] if len(args) == 1 else (args, kwargs))

    def report(self) -> Report:
        self._clock.collect()
        report = self.session.report()
        if self._is_alone and self._wishes.options.optimizer:
            return replace(report, skipped=(*report.skipped, Code.RANKS_UNASKED().decision("", "fused_optimizer")))
        return report

    def close(self) -> None:
        _runs.discard(self)
        if self._updates:
            self._updates.close()
        self.session.close()

    def _note_update(self, optimizer: Optimizer) -> None:
        if not self._is_alone and not any(group.get("capturable") for group in optimizer.param_groups):
            self.session.adopt(optimizer)
        if self._load is None or not self._can_mark():
            return
        self._end_batch()
        self._clock.step_ends(self._steps)
        self._clock.fetch_begins()
        self._steps, self._calls = self._steps + 1, 0
        if time.monotonic() >= self._next_reading:
            self._clock.collect()
            self._next_reading = time.monotonic() + SECONDS_BETWEEN_READINGS
        self.session.step_ended()
        self._last_update = next(_events)
        if not self._is_announced and self.session.warmed_up:
            self._is_announced = True
            _say(str(self.report()))

    def _can_mark(self) -> bool:
        """Not inside the user's own CUDA graph, whose events cannot be read."""
        return self.device.type != "cuda" or not is_on_side_stream(self.device)

    def _end_batch(self) -> None:
        load, self._load = self._load, None
        if load is not None:
            self._clock.batch_ends(load, None)

    def _has_busy_neighbour(self) -> bool:
        """Another module of this loop would be timed along with this one."""
        return any(run.session.is_testing and run.last_call > self._last_update for run in _runs if run is not self)

    def _log(self, log: Log, steps: list[StepTime]) -> None:
        memory = peak_memory_gib(self.device)
        for step in steps:
            log(scalars_of(step, self._ranks, memory), step.step)


def _say(text: str) -> None:
    if not rank():
        print(text, flush=True)
