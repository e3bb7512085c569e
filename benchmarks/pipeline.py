"""Lets groups compile side by side, and times each as soon as it is ready, with the others suspended."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from queue import SimpleQueue
from typing import NamedTuple

import psutil

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.rounds import Group, Harness, Results, Schedule


class _Running(NamedTuple):
    jobs: Sequence[Job]
    compiling: AsyncResult
    processes: ExitStack


def measure_groups(
    groups: Sequence[Sequence[Job]], schedule: Schedule, parallel: int, fit_in_memory: Callable[[list[Job]], bool]
) -> Iterator[Results]:
    """The results so far, after each group. One starts when it fits beside those that run, or else when none does."""
    harness, waiting, ready = Harness(), list(groups), SimpleQueue[Group]()
    running: dict[Group, _Running] = {}

    def has_room(jobs: Sequence[Job]) -> bool:
        together = [*jobs, *(job for each in running.values() for job in each.jobs)]
        return not running or (len(together) <= parallel and fit_in_memory(together))

    def compile_group(group: Group) -> None:
        try:
            group.wait_until_built()
            group.compile(parallel)
        finally:
            ready.put(group)

    with ThreadPool(len(groups)) as pool, ExitStack() as cleanup:
        while waiting or running:
            while jobs := next(filter(has_room, waiting), None):
                waiting.remove(jobs)
                processes = cleanup.enter_context(ExitStack())
                group = processes.enter_context(harness.started(jobs, schedule.verbose))
                running[group] = _Running(jobs, pool.apply_async(compile_group, [group]), processes)
            group = ready.get()
            _, compiling, processes = running.pop(group)
            compiling.get()
            with suspended(pid for other in running for pid in other.pids):
                group.take_turns(schedule)
            yield harness.results()  # first, since processes are slow to end
            processes.close()


@contextmanager
def suspended(pids: Iterable[int]) -> Iterator[None]:
    """With their compilers. A parent stops before its children are listed, so that it starts no more."""
    stopped, pending = [], list(pids)
    try:
        while pending:
            with suppress(psutil.NoSuchProcess):
                stopped.append(process := psutil.Process(pending.pop()))
                process.suspend()
                pending += (child.pid for child in process.children())
        yield
    finally:
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()
