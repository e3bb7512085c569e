"""Measures jobs against each other: one process each, and only one of them training at any time."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.process import Worker, WorkerError, started
from lightning_fastpath.runs import Kernel, Measurement


@dataclass(frozen=True)
class Schedule:
    rounds: int
    processes: int
    at_once: int | None
    verbose: bool


@dataclass
class _Notes:
    """All that the processes of one job have answered."""

    job: Job
    group: int
    warm_ups: list[dict[str, Any]] = field(default_factory=list)
    rounds: list[dict[str, Any]] = field(default_factory=list)
    profiles: list[list[dict[str, Any]]] = field(default_factory=list)
    last_report: dict[str, Any] | None = None
    has_failed: bool = False


@dataclass(frozen=True)
class Outcome:
    measurements: tuple[Measurement, ...]
    environment: dict[str, str | int | None]
    failures: tuple[str, ...]


def measure(jobs: Sequence[Job], schedule: Schedule) -> Outcome:
    """A job that fails is dropped, so that the others' results are kept."""
    size = schedule.at_once or len(jobs)
    notes = [_Notes(job, index // size) for index, job in enumerate(jobs)]
    failures: list[str] = []
    for repeat in range(schedule.processes):
        for start in range(0, len(notes), size):
            group = [each for each in notes[start : start + size] if not each.has_failed]
            with ExitStack() as stack:
                workers = [stack.enter_context(started(each.job, schedule.verbose)) for each in group]
                turns = _Turns(list(zip(workers, group, strict=True)), failures)
                turns.wait_until_built(is_first=not repeat and not start)
                turns.run(schedule.rounds)
    complete = [each for each in notes if not each.has_failed]
    if not complete:
        raise WorkerError(failures[0])
    measurements = tuple(_measurement(each, schedule.processes) for each in complete)
    return Outcome(measurements, complete[0].warm_ups[0]["environment"], tuple(failures))


class _Turns:
    def __init__(self, members: list[tuple[Worker, _Notes]], failures: list[str]) -> None:
        self._members, self._failures = members, failures

    def wait_until_built(self, is_first: bool) -> None:
        _progress(f"Building {', '.join(worker.job.label for worker, _ in self._members)}")
        for worker, notes in self._members:
            try:
                worker.answer()
            except WorkerError as error:
                if is_first:  # most likely a slip on the command line, and nothing is lost yet
                    raise
                self._drop(notes, error)

    def run(self, rounds: int) -> None:
        for notes, answer in self._each("warm up"):
            notes.warm_ups.append(answer)
            _progress(f"Warmed up {notes.job.label} in {answer['warm_up_s']:.1f} s")
            if not answer["is_warm"]:
                print(f"fastpath: {notes.job.label} has not finished warming up, and is timed anyway.", file=sys.stderr)
        for index in range(rounds):
            for notes, answer in self._each("round", backwards=index % 2 == 1):
                notes.rounds.append(answer)
        for worker, notes in self._members:  # last, because a profiler slows its process for good
            try:
                if not notes.has_failed:
                    notes.profiles += worker.ask("profile")["profiles"]
                    notes.last_report = worker.ask("finish")["report"]
            except WorkerError as error:
                self._failures.append(f"{error} This was after its rounds, whose times are kept.")

    def _each(self, request: str, backwards: bool = False) -> Iterator[tuple[_Notes, dict[str, Any]]]:
        for worker, notes in self._members[:: -1 if backwards else 1]:
            try:
                if not notes.has_failed:
                    yield notes, worker.ask(request)
            except WorkerError as error:
                self._drop(notes, error)

    def _drop(self, notes: _Notes, error: WorkerError) -> None:
        notes.has_failed = True
        self._failures.append(str(error))


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(text, file=sys.stderr)


def _measurement(notes: _Notes, processes: int) -> Measurement:
    rounds = notes.rounds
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
        processes=processes,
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
