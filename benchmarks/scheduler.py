"""Warms up several workers at once, and times each with all the others suspended."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# Roughly, for one worker. The other workloads take 4.
MEMORY_GIB = {"sd": 28, "gpt2": 18, "nemo-16": 11, "nemo-bf16": 11}


@dataclass(frozen=True)
class Job:
    workload: str
    peer: str
    module: str = "benchmarks.worker"

    @property
    def gib(self) -> int:
        return MEMORY_GIB.get(self.workload, 4)


class Worker:
    def __init__(self, job: Job, scratch: Path, kept_caches: Path | None, profile: bool) -> None:
        self.job, self.folder = job, scratch / f"{job.workload}.{job.peer}"
        self.folder.mkdir()
        self.pauses: list[tuple[float, float]] = []
        # Caches of its own, so that no peer warms up on another's work.
        home = (kept_caches or scratch).resolve() / self.folder.name
        caches = {name: str(home / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", job.module, job.workload, job.peer, self.folder, *["--profile"] * profile],
                cwd=ROOT,
                env={**os.environ, **caches},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        """To the worker and its compiler processes."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def finish(self) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            self.process.stdin.close()  # the worker's cue
        result = self.folder / "result.json"
        while self.process.poll() is None and not result.exists():
            time.sleep(0.05)
        self.signal(signal.SIGKILL)
        self.process.wait()
        if result.exists():
            return without_pauses(json.loads(result.read_text()), self.pauses)
        log = (self.folder / "log").read_text(errors="replace").strip()
        print(log[-3000:], file=sys.stderr)
        return {"error": log.rpartition("\n")[2][:300]}


def without_pauses(result: dict[str, Any], pauses: Iterable[tuple[float, float]]) -> dict[str, Any]:
    """A worker's clock is the same as ours, and runs on while it is suspended."""
    if span := result.pop("compiling_span", None):
        result["warm_up_s"] -= sum(max(min(end, span[1]) - max(start, span[0]), 0) for start, end in pauses)
    return result


def run_jobs(
    jobs: Iterable[Job], scratch: Path, kept_caches: Path | None, parallel: int, memory_gib: float, profile: bool
) -> Iterator[tuple[Job, dict[str, Any]]]:
    waiting, running = list(jobs), list[Worker]()
    try:
        while waiting or running:
            for job in list(waiting):
                fits = len(running) < parallel and sum(worker.job.gib for worker in running) + job.gib <= memory_gib
                if fits or not running:
                    waiting.remove(job)
                    running.append(Worker(job, scratch, kept_caches, profile))
            due = next((w for w in running if (w.folder / "ready").exists() or w.process.poll() is not None), None)
            if due is None:
                time.sleep(0.1)
                continue
            others = [worker for worker in running if worker is not due]
            for worker in others:
                worker.signal(signal.SIGSTOP)
            paused, result = time.perf_counter(), due.finish()
            running.remove(due)
            for worker in others:
                worker.pauses.append((paused, time.perf_counter()))
                worker.signal(signal.SIGCONT)
            yield due.job, result
    finally:
        for worker in running:
            worker.signal(signal.SIGKILL)
