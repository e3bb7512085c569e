"""A worker. It reads pickled jobs, and answers each with None or the error's traceback."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING

from lightning_fastpath.core.frames import with_deep_stack
from lightning_fastpath.core.log import log_swallowed

if TYPE_CHECKING:
    from lightning_fastpath.workers.jobs import Job

_NICENESS = 19


def _end_with(trainer: int) -> None:
    """The end of its input would not tell: a loader's processes hold the pipe too, and a compile reads none."""
    while os.getppid() == trainer:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _compile(job: "Job") -> None:
    from lightning_fastpath.workers import cache

    try:
        job.compile()
    except Exception as error:
        log_swallowed("a job has failed, perhaps because the cache is damaged", error)
        with cache.rebuilding(job.device.index or 0):
            job.compile()


@with_deep_stack
def main(trainer: int, device_bytes: int) -> None:
    os.nice(_NICENESS)
    threading.Thread(target=_end_with, args=[trainer], daemon=True).start()
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # so that nothing printed gets into an answer

    import torch

    import lightning_fastpath.rewrites  # noqa: F401  # registers our operators

    while True:
        job, failure = pickle.load(sys.stdin.buffer), None
        try:
            if job.device.type == "cuda":
                torch.cuda.set_device(job.device)
                torch.cuda.set_per_process_memory_fraction(min(device_bytes / torch.cuda.mem_get_info()[1], 1.0))
            _compile(job)
        except Exception as error:
            log_swallowed("a job has failed", error)
            failure = traceback.format_exc()
        pickle.dump(failure, answers)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
