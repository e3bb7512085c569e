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

from lightning_fastpath import rewrites
from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.storage import FileError, FilePath
from lightning_fastpath.errors import ConfigError, FastPathWarning
from lightning_fastpath.metrics.environment import usable_cores
from lightning_fastpath.runtime import stopwatch
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.options import check_options, parse_options
from lightning_fastpath.runtime.prepare import Prepared, prepare
from lightning_fastpath.runtime.states import Failures
from lightning_fastpath.runtime.tuning import TuningPolicy
from lightning_fastpath.tune import identity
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

    def options_for(self, context: Context, spec: CallSpec, sample: Sample) -> RegionOptions | None:
        if spec.path not in self._choices:
            started, python_random = time.perf_counter(), random.getstate()
            try:
                if self._thread_ms is not None:  # first, because compiled code is tied to the count
                    self._time_threads(self._thread_ms, context, spec, sample)
                    return None
                self._choices[spec.path] = self._search(context, spec, sample)
            except Exception as error:  # the preparation that follows reports it if it is the region's
                self._choices[spec.path] = Choice(spec.path, identity.inputs_of(sample.inputs))
                self.notes.append(Code.ERROR.caught(error).decision(spec.path, "the search"))
            finally:
                random.setstate(python_random)
                self._seconds_left -= time.perf_counter() - started
        choice = self._choices[spec.path]
        if not choice.applied:
            self._declined[spec.path] = Code.SEARCH_CHOSE_EAGER()
            return None
        return identity.chosen(spec.options, choice)

    def step_ends(self, regions: int) -> dict[str, Reason]:
        self._regions = regions
        if self._thread_ms:
            fastest, current = min(self._thread_ms, key=self._thread_ms.__getitem__), torch.get_num_threads()
            self._threads = fastest if self._thread_ms[fastest] < _TIE * self._thread_ms[current] else current
            self._thread_ms = None
            self._set_threads(self._threads)
        if len(self._choices) > len(self._saved.regions if self._saved else ()):
            self._save()
        return super().step_ends(regions)

    def on_dropped(self, paths: Collection[str], optimizer: bool) -> None:
        super().on_dropped(paths, optimizer)
        for path in self._choices.keys() & paths:
            self._choices[path] = replace(self._choices[path], applied=False)
        self._save()

    def _time_threads(self, totals: Counter[int], context: Context, spec: CallSpec, sample: Sample) -> None:
        current, cores = torch.get_num_threads(), usable_cores()
        # With other ranks on the machine, the cores that look free are theirs.
        most = min(current, cores) if torch.distributed.is_initialized() else cores
        try:
            for count in dict.fromkeys([current, *(max(most >> halvings, 1) for halvings in range(3))]):
                torch.set_num_threads(count)
                totals[count] += stopwatch.eager_ms(context, spec, sample)  # type: ignore[assignment]
        finally:
            torch.set_num_threads(current)

    def _search(self, context: Context, spec: CallSpec, sample: Sample) -> Choice:
        started = time.perf_counter()
        share = max(self._seconds_left, 0) / max(self._regions - len(self._choices), 1)
        eager_ms = stopwatch.eager_ms(context, spec, sample)
        best = Choice(spec.path, identity.inputs_of(sample.inputs), eager_ms=eager_ms)
        changes = [{}, *self._changes(spec)]
        for done, change in enumerate(tqdm(changes, f"FastPath tunes {spec.path}", disable=not self._path)):
            if done and time.perf_counter() - started >= share:
                reason = Code.SEARCH_OUT_OF_TIME(self._budget, done, len(changes))
                self.notes.append(reason.decision(spec.path, "the rest of the search"))
                break
            candidate = replace(best, **change)
            context.memory.evict_for_preparation()
            tried = replace(spec, options=identity.chosen(spec.options, candidate))
            outcome = prepare(context, tried, sample, Failures())[0]
            if isinstance(outcome, Prepared) and not outcome.faults:
                milliseconds = stopwatch.prepared_ms(spec, sample, outcome)
                if best.ms is None or milliseconds < _TIE * best.ms:
                    best = replace(candidate, ms=milliseconds)
            del outcome
        return replace(best, applied=best.ms is None or best.ms < _TIE * eager_ms or spec.options.is_named)

    def _changes(self, spec: CallSpec) -> Iterator[dict[str, Any]]:
        """Those that can exist here and would make a difference. Another compiler costs most, so it comes last."""
        changes: list[tuple[str, Any]] = [("backend", "eager")]
        changes += [("cuda_graphs", False)] if self._device.type == "cuda" else []
        for create in rewrites.REWRITES:
            alternatives = create().alternatives(spec.method.module, self._device.type)
            changes += [(option.name, value) for option, value in alternatives]
        changes += [("backend", "thunder")] if find_spec("thunder") else []
        for name, value in changes:
            if name in identity.open_options(spec.options) and self._can_exist(name, value):
                yield {name: value}

    def _can_exist(self, name: str, value: Any) -> bool:
        try:
            check_options(parse_options({name: value}), self._device.type)
        except ConfigError as error:
            log_swallowed(f"the search leaves out {name}={value!r}", error)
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
            log_swallowed("the plan is not saved", error)
            warnings.warn(f"FastPath trains on without saving its plan. {error}", FastPathWarning, stacklevel=1)
