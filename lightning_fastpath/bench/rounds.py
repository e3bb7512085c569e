"""Measures jobs against each other: one process each, and nothing else trains while one of them is timed."""

import itertools
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.process import Worker, WorkerError, started
from lightning_fastpath.runs import Kernel, Measurement


@dataclass(frozen=True)
class Schedule:
    rounds: int
    verbose: bool = False
    profile: bool = True


@dataclass
class _Notes:
    """All that the processes of one job have answered."""

    job: Job
    group: int
    warm_ups: list[dict[str, Any]] = field(default_factory=list)
    rounds: dict[Worker, list[dict[str, Any]]] = field(default_factory=dict)
    profiles: list[list[dict[str, Any]]] = field(default_factory=list)
    last_report: dict[str, Any] | None = None
    has_failed: bool = False


@dataclass(frozen=True)
class Results:
    measurements: tuple[Measurement, ...]
    warm_ups: tuple[dict[str, Any], ...]  # for each measurement, what its first process answered
    failures: tuple[WorkerError, ...]

    @property
    def environment(self) -> dict[str, str | int | None]:
        return dict(self.warm_ups[0]["environment"])


def measure(jobs: Sequence[Job], schedule: Schedule, processes: int, at_once: int | None) -> Results:
    """In groups of ``at_once``, and then all of it again in fresh processes."""
    size, harness = at_once or len(jobs), Harness()
    for index, start in enumerate([*range(0, len(jobs), size)] * processes):
        with harness.started(jobs[start : start + size], schedule.verbose) as group:
            group.wait_until_built(is_first=not index)
            group.take_turns(schedule)
    results = harness.results()
    if not results.measurements:
        raise results.failures[0]
    return results


class Harness:
    """A job gets a process each time that it is listed. One that fails is dropped, and the others' results are kept."""

    def __init__(self) -> None:
        self._notes: dict[int, _Notes] = {}
        self._failures: list[WorkerError] = []
        self._groups = itertools.count()

    @contextmanager
    def started(self, jobs: Sequence[Job], verbose: bool) -> Iterator["Group"]:
        index = next(self._groups)
        notes = [self._notes.setdefault(id(job), _Notes(job, index)) for job in jobs]
        with ExitStack() as stack:
            members = [(stack.enter_context(started(each.job, verbose)), each) for each in notes if not each.has_failed]
            yield Group(members, self._failures)

    def results(self) -> Results:
        """Of the groups that have taken their turns."""
        timed = [each for each in self._notes.values() if each.rounds and not each.has_failed]
        warm_ups = tuple(each.warm_ups[0] for each in timed)
        return Results(tuple(map(_measurement, timed)), warm_ups, tuple(self._failures))


class Group:
    """Processes that take turns."""

    def __init__(self, members: list[tuple[Worker, _Notes]], failures: list[WorkerError]) -> None:
        self._members, self._failures = members, failures

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker, _ in self._members]

    def wait_until_built(self, is_first: bool = False) -> None:
        _progress(f"Building {', '.join(worker.job.label for worker, _ in self._members)}")
        for worker, notes in self._members:
            try:
                worker.answer()
            except WorkerError as error:
                if is_first:  # most likely a slip on the command line, and nothing is lost yet
                    raise
                self._drop(notes, error)

    def compile(self, parallel: int) -> None:
        """The first steps of so many at a time. Each ends its warm-up alone, when they take turns."""
        with ThreadPool(parallel) as pool:  # unlike an executor, it does not hold up Ctrl-C
            pool.starmap(self._ask, [(*member, "compile") for member in self._members], chunksize=1)

    def take_turns(self, schedule: Schedule) -> None:
        for worker, notes in self._members:
            if answer := self._ask(worker, notes, "warm up"):
                notes.warm_ups.append(answer)
                label = notes.job.label
                _progress(f"Warmed up {label} in {answer['warm_up_s']:.1f} s")
                if not answer["is_warm"]:
                    print(f"fastpath: {label} has not finished warming up, and is timed anyway.", file=sys.stderr)
        for index in range(schedule.rounds):
            for worker, notes in self._members[:: -1 if index % 2 else 1]:
                if answer := self._ask(worker, notes, "round"):
                    notes.rounds.setdefault(worker, []).append(answer)
        for worker, notes in self._members:  # last, because a profiler slows its process for good
            try:
                if not notes.has_failed:
                    notes.profiles += worker.ask("profile")["profiles"] if schedule.profile else []
                    notes.last_report = worker.ask("finish")["report"]
            except WorkerError as error:
                advice = f"{error.advice} This was after its rounds, whose times are kept.".lstrip()
                self._failures.append(WorkerError(error.label, error.cause, advice, error.output))

    def _ask(self, worker: Worker, notes: _Notes, request: str) -> dict[str, Any] | None:
        try:
            return None if notes.has_failed else worker.ask(request)
        except WorkerError as error:
            self._drop(notes, error)
            return None

    def _drop(self, notes: _Notes, error: WorkerError) -> None:
        notes.has_failed = True
        self._failures.append(error)


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(text, file=sys.stderr)


def _measurement(notes: _Notes) -> Measurement:
    rounds = [each for of_process in notes.rounds.values() for each in of_process]
    samples = [each["samples"] for each in rounds]
    memory = tuple(each["memory_gib"] for each in rounds if each["memory_gib"] is not None)
    return Measurement(
        name=notes.job.name,
        step_ms=tuple(_short(sum(each["phases_ms"].values())) for each in rounds),
        samples_per_step=None if None in samples else statistics.fmean(samples),
        peak_memory_gib=_short(max(memory)) if memory else None,
        warm_up_s=_short(notes.warm_ups[0]["warm_up_s"]),  # later processes find the compiler's cache filled
        phases_ms={name: tuple(_short(each["phases_ms"][name]) for each in rounds) for name in rounds[0]["phases_ms"]},
        kernels=_median_kernels(notes.profiles),
        report=_report(notes),
        processes=len(notes.rounds),
        memory_gib=tuple(map(_short, memory)),
        value=notes.job.value,
        group=notes.group,
        host_ms=tuple(_short(each["host_ms"]) for each in rounds),
    )


def _report(notes: _Notes) -> dict[str, Any] | None:
    """FastPath's own clock runs on while its Trainer waits, so what rests on it is taken from before the rounds."""
    early = notes.warm_ups[-1]["report"]
    if early is None:
        return None
    return {**(notes.last_report or early), **{key: early[key] for key in ("summary", "causes") if key in early}}


def _median_kernels(profiles: list[list[dict[str, Any]]]) -> tuple[Kernel, ...]:
    seen = defaultdict(list)
    for profile in profiles:
        for kernel in profile:
            seen[kernel["name"]].append(kernel)

    def median(rows: list[dict[str, Any]], key: str) -> float:
        return _short(statistics.median([row[key] for row in rows] + [0.0] * (len(profiles) - len(rows))))

    kernels = [Kernel(name, median(rows, "ms"), median(rows, "calls")) for name, rows in seen.items()]
    return tuple(sorted((kernel for kernel in kernels if kernel.calls), key=lambda kernel: -kernel.ms))


def _short(value: float) -> float:
    return float(f"{value:.5g}")
