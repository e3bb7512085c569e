"""The process that trains one variant. It reads requests and writes answers, one line of JSON each."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.errors import ConfigError, summarize

Exchange = Callable[[dict[str, Any]], str]


class _Line:
    """Takes over standard input and output, so that what the user's code prints cannot get into an answer."""

    def __init__(self) -> None:
        self._requests, self._answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def read(self) -> Any:
        if not (line := self._requests.readline()):
            os._exit(1)  # the command is gone
        return json.loads(line)

    def write(self, answer: dict[str, Any]) -> None:
        print(json.dumps(answer, default=str), file=self._answers, flush=True)

    def exchange(self, answer: dict[str, Any]) -> str:
        self.write(answer)
        return str(self.read())


def train(job: Job, folder: str, exchange: Exchange) -> dict[str, Any]:
    """Returns the last answer, which may be an error."""
    try:
        return _fit(job, folder, exchange)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": _describe(error, job)}


def _fit(job: Job, folder: str, exchange: Exchange) -> dict[str, Any]:
    import torch  # only now, since an import may print

    from lightning_fastpath import FastPath
    from lightning_fastpath.bench import target
    from lightning_fastpath.bench.stopwatch import Stopwatch

    fastpath = None if job.options is None else FastPath(**job.options)
    module, loader = target.build(job)
    stopwatch = Stopwatch(exchange, fastpath, job.steps)
    trainer = target.trainer_for(module, job, folder, [stopwatch], [fastpath] if fastpath else [])
    exchange({})  # built; it warms up in its turn
    trainer.fit(torch.compile(module, mode=job.compile_mode) if job.compile_mode else module, loader)
    if not stopwatch.is_done:
        raise ConfigError("Training ended early. Return a loader that has batches, and a module that does not stop.")
    return {"report": fastpath and fastpath.report().to_dict()}


def _describe(error: BaseException, job: Job) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename) == Path(job.file).resolve()]
    where = f" at {job.file}:{own[-1].lineno}" if own else ""
    if "out of memory" in str(error):
        return f"out of memory{where}. Use a smaller batch, or --at-once 1 to hold one model at a time."
    return f"{summarize(error).rstrip('.')}{where}. Use --verbose for the traceback."


def main() -> None:
    line = _Line()
    line.write(train(Job(**line.read()), sys.argv[1], line.exchange))


if __name__ == "__main__":
    main()
