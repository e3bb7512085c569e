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
MEMORY_GIB = {"sd": 28, "gpt2": 18}  # roughly, for one worker; 4 for the other workloads


@dataclass(frozen=True)
class Job:
    workload: str
    peer: str
    module: str = "benchmarks.worker"

    @property
    def gib(self) -> int:
        return MEMORY_GIB.get(self.workload, 4)


class Worker:
    def __init__(self, job: Job, scratch: Path, profile: bool) -> None:
        self.job, self.folder = job, scratch / f"{job.workload}.{job.peer}"
        self.folder.mkdir()
        # A cache of its own, so that every warm-up is a cold one.
        caches = {name: str(self.folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    job.module,
                    job.workload,
                    job.peer,
                    self.folder,
                    *["--profile"] * profile,
                ],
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
            return json.loads(result.read_text())
        log = (self.folder / "log").read_text(errors="replace").strip()
        print(log[-3000:], file=sys.stderr)
        return {"error": log.rpartition("\n")[2][:300]}


def run_jobs(
    jobs: Iterable[Job], scratch: Path, parallel: int, memory_gib: float, profile: bool
) -> Iterator[tuple[Job, dict[str, Any]]]:
    waiting, running = list(jobs), list[Worker]()
    try:
        while waiting or running:
            for job in list(waiting):
                fits = len(running) < parallel and sum(worker.job.gib for worker in running) + job.gib <= memory_gib
                if fits or not running:
                    waiting.remove(job)
                    running.append(Worker(job, scratch, profile))
            due = next((w for w in running if (w.folder / "ready").exists() or w.process.poll() is not None), None)
            if due is None:
                time.sleep(0.1)
                continue
            others = [worker for worker in running if worker is not due]
            for worker in others:
                worker.signal(signal.SIGSTOP)
            result = due.finish()
            running.remove(due)
            for worker in others:
                worker.signal(signal.SIGCONT)
            yield due.job, result
    finally:
        for worker in running:
            worker.signal(signal.SIGKILL)
