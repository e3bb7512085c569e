"""The process that trains one variant. It reads requests and writes answers, one line of JSON each."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning_fastpath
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
        return dict(zip(("error", "advice"), _describe(error, job), strict=True))


def _fit(job: Job, folder: str, exchange: Exchange) -> dict[str, Any]:
    import torch  # only now, since an import may print

    from lightning_fastpath.bench import target
    from lightning_fastpath.bench.stopwatch import Stopwatch

    stopwatch = Stopwatch(exchange, job.steps)
    if job.has_own_trainer:
        stopwatch.wait_for_start()
        target.load_function(Path(job.file), job.function)(stopwatch=stopwatch, folder=folder, **job.arguments)
    else:
        options = {**(job.options or {}), "wait_for_compiler": True}  # the final tier is what is timed
        plugins = [] if job.options is None else [lightning_fastpath.FastPath(**options)]
        module, loader = target.build(job)
        trainer = target.trainer_for(module, job, folder, [stopwatch], plugins)
        stopwatch.wait_for_start()
        trainer.fit(torch.compile(module, mode=job.compile_mode) if job.compile_mode else module, loader)
    if not stopwatch.is_done:
        raise ConfigError("Training ended early. Return a loader that has batches, and a module that does not stop.")
    return {"report": stopwatch.plugin_report()}


def _describe(error: BaseException, job: Job) -> tuple[str, str]:
    """The cause, and the advice."""
    if isinstance(error, ConfigError):
        return str(error), ""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename) == Path(job.file).resolve()]
    where = f" at {job.file}:{own[-1].lineno}" if own else ""
    if "out of memory" in str(error):
        return f"out of memory{where}.", "Use a smaller batch, or --at-once 1 to hold one model at a time."
    return f"{summarize(error).rstrip('.')}{where}.", "Use --verbose for the traceback."


def main() -> None:
    line = _Line()
    line.write(train(Job(**line.read()), sys.argv[1], line.exchange))


if __name__ == "__main__":
    main()
