"""Starts workers as jobs and room allow, and ends them."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto

import filelock
import torch

from lightning_fastpath.core.log import log_swallowed, logger
from lightning_fastpath.metrics.environment import free_host_bytes, usable_cores
from lightning_fastpath.workers import cache
from lightning_fastpath.workers.jobs import Job

_MOST = 8
_HOST_BYTES = 4 << 30  # for each, with the processes in which it compiles kernels
_CONTEXT_BYTES = 1 << 30  # on the device
_TENSOR_BYTES = 1 << 30  # that Inductor may allocate there to time matmuls
_IDLE_SECONDS = 10  # then it gives its memory back
_JOB_SECONDS = 900  # then it is taken to hang
_RETRY_SECONDS = 0.1  # for a job that another rank is at

Task = tuple[Job, "Future[Outcome]"]


class Outcome(Enum):
    CACHED = auto()
    REFUSED = auto()  # it has raised, perhaps for lack of something that only the trainer has
    CRASHED = auto()


def capacity(device: torch.device, local_ranks: int) -> int:
    """For one rank of the node. A core is left to each trainer, and half of what is free on the device."""
    shares = [usable_cores() // local_ranks - 1, free_host_bytes() // local_ranks // _HOST_BYTES]
    limits = [_MOST, *shares] if os.name == "posix" else [0]
    if device.type == "cuda":
        limits.append(torch.cuda.mem_get_info(device)[0] // 2 // (_CONTEXT_BYTES + _TENSOR_BYTES))
    return min(limits)


class Workers:
    """Each has a thread here that waits for its answers. None is started before there is a job."""

    def __init__(self, local_ranks: int) -> None:
        self.local_ranks = local_ranks
        self._waiting: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._outcomes: dict[str, Future[Outcome]] = {}
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._capacity = 0
        self._lock = threading.Lock()

    def submit(self, job: Job) -> "Future[Outcome]":
        with self._lock:
            if job.key in self._outcomes and not self._outcomes[job.key].done():  # dynamic shapes share a key
                return self._outcomes[job.key]
            outcome = self._outcomes[job.key] = Future()
            if not self._processes:
                self._capacity = capacity(job.device, self.local_ranks)
            if self._capacity < 1:  # the run has taken the room since it began
                outcome.set_result(Outcome.REFUSED)
                return outcome
            self._waiting.put((job, outcome))
            if len(self._processes) < min(sum(not each.done() for each in self._outcomes.values()), self._capacity):
                self._start()
            return outcome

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
        threads = str(max(usable_cores() // self.local_ranks // self._capacity, 1))
        kernels = {"TRITON_CACHE_DIR": cache.shared_triton_folder()} if self.local_ranks > 1 else {}
        imports = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
        process = subprocess.Popen(
            [sys.executable, "-m", __package__, str(os.getpid()), str(_TENSOR_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"TORCHINDUCTOR_COMPILE_THREADS": threads, **os.environ, **kernels, **imports},
            start_new_session=True,
        )
        self._processes.add(process)
        threading.Thread(target=self._serve, args=[process], name="FastPath's worker", daemon=True).start()

    def _serve(self, process: "subprocess.Popen[bytes]") -> None:
        while task := self._next_for(process):
            if (outcome := _ask_unless_taken(process, task[0])) is None:
                self._waiting.put(task)  # the others go first, and it then finds the other rank's work in the cache
                time.sleep(_RETRY_SECONDS)
                continue
            task[1].set_result(outcome)
            if outcome is Outcome.CRASHED:
                with self._lock:
                    self._processes.discard(process)
                    if not self._waiting.empty():
                        self._start()
                break
        _kill(process)
        with suppress(OSError), process:  # closes the pipes
            pass

    def _next_for(self, process: "subprocess.Popen[bytes]") -> Task | None:
        while process in self._processes:
            with suppress(queue.Empty):
                return self._waiting.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if self._waiting.empty():
                    self._processes.discard(process)
        return None


def _ask_unless_taken(process: "subprocess.Popen[bytes]", job: Job) -> Outcome | None:
    """None while a worker of another rank or run compiles the same graph."""
    try:
        with cache.lock_for(job.name).acquire(blocking=False):
            return _ask(process, job)
    except filelock.Timeout:
        return None
    except (OSError, NotImplementedError) as error:
        log_swallowed("the cache's folder takes no lock, so no worker could write there", error)
        return Outcome.REFUSED


def _ask(process: "subprocess.Popen[bytes]", job: Job) -> Outcome:
    assert process.stdin and process.stdout
    deadline = threading.Timer(_JOB_SECONDS, _kill, [process])
    deadline.daemon = True
    deadline.start()
    try:
        pickle.dump(job, process.stdin)
        process.stdin.flush()
        failure = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        log_swallowed("a worker has ended in a compile", error)
        return Outcome.CRASHED
    finally:
        deadline.cancel()
    if failure:
        logger.debug("a worker cannot compile a graph:\n%s", failure)
    return Outcome.REFUSED if failure else Outcome.CACHED


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With the processes that it has started."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
