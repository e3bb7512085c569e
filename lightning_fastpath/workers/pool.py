"""Starts workers as jobs and room allow, and ends them."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto

import torch

from lightning_fastpath.core.log import log_swallowed, logger
from lightning_fastpath.metrics.environment import free_host_bytes, usable_cores
from lightning_fastpath.workers.jobs import Job

_MOST = 8
_HOST_BYTES = 4 << 30  # for each, with the processes in which it compiles kernels
_CONTEXT_BYTES = 1 << 30  # on the device
_TENSOR_BYTES = 1 << 30  # that Inductor may allocate there to time matmuls
_IDLE_SECONDS = 10  # then it gives its memory back


class Outcome(Enum):
    CACHED = auto()
    REFUSED = auto()  # it has raised, perhaps for lack of something that only the trainer has
    CRASHED = auto()


def capacity(device: torch.device) -> int:
    """A core is left to the trainer, and half of what is free on the device."""
    limits = [_MOST, usable_cores() - 1, free_host_bytes() // _HOST_BYTES] if os.name == "posix" else [0]
    if device.type == "cuda":
        limits.append(torch.cuda.mem_get_info(device)[0] // 2 // (_CONTEXT_BYTES + _TENSOR_BYTES))
    return min(limits)


class Workers:
    """Each has a thread here that waits for its answers. None is started before there is a job."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Job, Future[Outcome]]] = queue.SimpleQueue()
        self._outcomes: dict[str, Future[Outcome]] = {}
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._capacity = 0
        self._lock = threading.Lock()

    def submit(self, job: Job) -> "Future[Outcome]":
        with self._lock:
            if job.key not in self._outcomes or self._outcomes[job.key].done():  # dynamic shapes share a key
                self._outcomes[job.key] = Future()
                self._waiting.put((job, self._outcomes[job.key]))
                if not self._processes:
                    self._capacity = max(capacity(job.device), 1)
                unfinished = sum(not each.done() for each in self._outcomes.values())
                if len(self._processes) < min(unfinished, self._capacity):
                    self._start()
            return self._outcomes[job.key]

    def close(self) -> None:
        with self._lock:
            processes, self._processes = self._processes, set()
            while not self._waiting.empty():
                with suppress(queue.Empty):
                    self._waiting.get_nowait()[1].set_result(Outcome.CRASHED)
        for process in processes:
            _kill(process)

    def _start(self) -> None:
        """It never imports the user's script, and has a process group of its own, which Ctrl-C passes by."""
        threads = str(max(usable_cores() // self._capacity, 1))
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        process = subprocess.Popen(
            [sys.executable, "-m", __package__, str(os.getpid()), str(_TENSOR_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"TORCHINDUCTOR_COMPILE_THREADS": threads, **os.environ, "PYTHONPATH": search_path},
            start_new_session=True,
        )
        self._processes.add(process)
        threading.Thread(target=self._serve, args=[process], name="FastPath's worker", daemon=True).start()

    def _serve(self, process: "subprocess.Popen[bytes]") -> None:
        while task := self._next_for(process):
            task[1].set_result(outcome := _ask(process, task[0]))
            if outcome is Outcome.CRASHED:
                with self._lock:
                    self._processes.discard(process)
                    if not self._waiting.empty():
                        self._start()
                break
        _kill(process)
        with suppress(OSError), process:  # closes the pipes
            pass

    def _next_for(self, process: "subprocess.Popen[bytes]") -> "tuple[Job, Future[Outcome]] | None":
        while process in self._processes:
            with suppress(queue.Empty):
                return self._waiting.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if self._waiting.empty():
                    self._processes.discard(process)
        return None


def _ask(process: "subprocess.Popen[bytes]", job: Job) -> Outcome:
    assert process.stdin and process.stdout
    try:
        pickle.dump(job, process.stdin)
        process.stdin.flush()
        failure = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        log_swallowed("a worker has ended in a compile", error)
        return Outcome.CRASHED
    if failure:
        logger.debug("a worker cannot compile a graph:\n%s", failure)
    return Outcome.REFUSED if failure else Outcome.CACHED


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With the processes that it has started."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
