"""Changes one option of a region at a time, and keeps each change that is faster on the user's batch."""

import random
import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.builder import CallSpec, ProgramBuilder, check_options
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core.storage import FileError, FilePath
from lightning_fastpath.errors import ConfigError, FastPathWarning, summarize
from lightning_fastpath.metrics.environment import usable_cores
from lightning_fastpath.records import Decision
from lightning_fastpath.runtime.prepare import run_trial
from lightning_fastpath.runtime.tuning import TuningPolicy
from lightning_fastpath.tune import identity, stopwatch
from lightning_fastpath.tune.plans import Choice, SavedPlan

_TIE = 0.97  # a change has to take less than this share of the time


class SearchPolicy(TuningPolicy):
    def __init__(
        self, root: nn.Module, device: torch.device, seconds: float, path: FilePath | None, sets_threads: bool
    ) -> None:
        super().__init__()
        self._model, self._device, self._path = identity.model_hash(root), device, path
        self._budget = self._seconds_left = seconds
        self._choices: dict[str, Choice] = {}
        self._regions = 1
        self._threads: int | None = None
        self._thread_ms: Counter[int] | None = Counter() if device.type == "cpu" and sets_threads else None
        self._saved: SavedPlan | None = None

    def options_for(
        self, builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]
    ) -> RegionOptions | None:
        if subject.path not in self._choices:
            started, python_random = time.perf_counter(), random.getstate()
            try:
                if self._thread_ms is not None:  # first, because compiled code is tied to the count
                    self._time_threads(self._thread_ms, builder, subject, arguments, used)
                    return None
                self._choices[subject.path] = self._search(builder, subject, arguments, used)
            except Exception as error:  # the trial that follows reports it if it is the region's
                self._choices[subject.path] = Choice(subject.path, identity.inputs_of(arguments))
                self.notes.append(Decision(subject.path, "the search", summarize(error)))
            finally:
                random.setstate(python_random)
                self._seconds_left -= time.perf_counter() - started
        choice = self._choices[subject.path]
        if not choice.applied:
            self.declined[subject.path] = "the search found nothing faster than eager"
            return None
        return identity.chosen(subject.options, choice)

    def step_ends(self, regions: int) -> None:
        self._regions = regions
        if self._thread_ms:
            fastest, current = min(self._thread_ms, key=self._thread_ms.__getitem__), torch.get_num_threads()
            self._threads = fastest if self._thread_ms[fastest] < _TIE * self._thread_ms[current] else current
            self._thread_ms = None
            self._set_threads(self._threads)
        if len(self._choices) > len(self._saved.regions if self._saved else ()):
            self._save()

    def on_dropped(self, paths: Collection[str]) -> None:
        for path in self._choices.keys() & paths:
            self._choices[path] = replace(self._choices[path], applied=False)
        self._save()

    def _time_threads(self, totals: Counter[int], builder: ProgramBuilder, subject: CallSpec, *call: Any) -> None:
        current, cores = torch.get_num_threads(), usable_cores()
        # With other ranks on the machine, the cores that look free are theirs.
        most = min(current, cores) if torch.distributed.is_initialized() else cores
        try:
            for count in dict.fromkeys([current, *(max(most >> halvings, 1) for halvings in range(3))]):
                torch.set_num_threads(count)
                totals[count] += stopwatch.eager_ms(builder, subject, *call)  # type: ignore[assignment]
        finally:
            torch.set_num_threads(current)

    def _search(
        self, builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]
    ) -> Choice:
        started = time.perf_counter()
        share = max(self._seconds_left, 0) / max(self._regions - len(self._choices), 1)
        eager_ms = stopwatch.eager_ms(builder, subject, arguments, used)
        best = Choice(subject.path, identity.inputs_of(arguments), eager_ms=eager_ms)
        changes = [{}, *self._changes(builder, subject)]
        for done, change in enumerate(tqdm(changes, f"FastPath tunes {subject.path}", disable=not self._path)):
            if done and time.perf_counter() - started >= share:
                reason = f"its part of the {self._budget:g} s ran out after {done} of {len(changes)} candidates"
                self.notes.append(Decision(subject.path, "the rest of the search", reason))
                break
            candidate = replace(best, **change)
            builder.memory.clear_for_trial()
            tried = replace(subject, options=identity.chosen(subject.options, candidate))
            outcome = run_trial(builder, tried, arguments, used, None, {})
            if outcome.program and not outcome.faults:
                milliseconds = stopwatch.outcome_ms(builder, subject, arguments, used, outcome)
                if best.ms is None or milliseconds < _TIE * best.ms:
                    best = replace(candidate, ms=milliseconds)
            del outcome
        return replace(best, applied=best.ms is None or best.ms < _TIE * eager_ms or subject.options.is_named)

    def _changes(self, builder: ProgramBuilder, subject: CallSpec) -> Iterator[dict[str, Any]]:
        """Those that can exist here and would make a difference. Another compiler costs most, so it comes last."""
        on_gpu = self._device.type == "cuda"
        kinds = {cls.__name__ for module in subject.method.module.modules() for cls in type(module).__mro__}
        changes: list[tuple[str, Any, bool]] = [
            ("backend", "eager", True),
            ("cuda_graphs", False, on_gpu),
            ("channels_last", not on_gpu, bool(kinds & {"Conv2d", "Conv3d"})),
            ("group_norm", "apex", on_gpu and "GroupNorm" in kinds),
            ("group_norm", False, on_gpu and "GroupNorm" in kinds),
            ("backend", "thunder", find_spec("thunder") is not None),
        ]
        for name, value, matters in changes:
            if matters and name in identity.open_options(subject.options) and self._can_exist(name, value):
                yield {name: value}

    def _can_exist(self, name: str, value: Any) -> bool:
        try:
            check_options(Options(RegionOptions(**{name: value})), self._device.type)
        except ConfigError:
            return False
        return True

    def _save(self) -> None:
        choices = tuple(self._choices.values())
        self._saved = SavedPlan(
            self._model, identity.hardware(self._device), choices, self._threads, self.fuses_optimizer
        )
        try:
            if self._path:
                self._saved.save(self._path)
                self.saved_to = str(self._path)
        except FileError as error:
            warnings.warn(f"FastPath trains on without saving its plan. {error}", FastPathWarning, stacklevel=1)
