"""The command's handle on a worker."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.errors import ConfigError


class WorkerError(ConfigError):
    """A variant could not be trained."""


class Worker:
    def __init__(self, job: Job, process: "subprocess.Popen[str]", log: Path) -> None:
        self.job, self._process, self._log = job, process, log

    def send(self, request: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # its end shows in the answer
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        answer = json.loads(line) if line.endswith("\n") else {"error": self._last_words()}
        if "error" in answer:
            self._process.kill()  # frees its memory for the others
            raise WorkerError(f"{self.job.label}: {answer['error']}")
        return dict(answer)

    def ask(self, request: str) -> dict[str, Any]:
        self.send(request)
        return self.answer()

    def _last_words(self) -> str:
        status = self._process.wait()
        if status == -9:
            return "its process was killed, most likely for lack of memory. Use --at-once 1 or a smaller batch."
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
        return f"its process ended with status {status}{f' ({last})' if last else ''}. Use --verbose for its output."


@contextmanager
def started(job: Job, verbose: bool) -> Iterator[Worker]:
    """The worker's first answer says that it has built its model."""
    search_path = os.pathsep.join(entry for entry in sys.path if entry)
    with tempfile.TemporaryDirectory(prefix="fastpath-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "output.txt")
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "lightning_fastpath.bench.worker", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if verbose else output,
                text=True,
                env={**os.environ, "PYTHONPATH": search_path},
            )
        try:
            worker = Worker(job, process, log)
            worker.send(asdict(job))
            yield worker
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=10)  # time to end its loader's processes
        finally:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass
