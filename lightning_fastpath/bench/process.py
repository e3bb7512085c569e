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
from lightning_fastpath.option_text import VARIABLE

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_KEPT_OUTPUT = 5000  # characters


class WorkerError(ConfigError):
    """A variant could not be trained. ``advice`` names flags of the command, and ``output`` is how its log ends."""

    def __init__(self, label: str, cause: str, advice: str = "", output: str = "") -> None:
        super().__init__(f"{label}: {cause} {advice}".rstrip())
        self.label, self.cause, self.advice, self.output = label, cause, advice, output


class Worker:
    def __init__(self, job: Job, process: "subprocess.Popen[str]", log: Path) -> None:
        self.job, self._process, self._log = job, process, log

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, request: Any) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # its end shows in the answer
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        answer = json.loads(line) if line.endswith("\n") else self._last_words()
        if "error" in answer:
            self._process.kill()  # frees its memory for the others
            raise WorkerError(self.job.label, answer["error"], answer["advice"], self._output())
        return dict(answer)

    def ask(self, request: str) -> dict[str, Any]:
        self.send(request)
        return self.answer()

    def _last_words(self) -> dict[str, str]:
        status = self._process.wait()
        if status == -9:
            cause = "its process was killed, most likely for lack of memory."
            return {"error": cause, "advice": "Use --at-once 1 or a smaller batch."}
        last = self._output().rpartition("\n")[2][:200]
        cause = f"its process ended with status {status}{f' ({last})' if last else ''}."
        return {"error": cause, "advice": "Use --verbose for its output."}

    def _output(self) -> str:
        return self._log.read_text(errors="replace").strip()[-_KEPT_OUTPUT:]


@contextmanager
def started(job: Job, verbose: bool) -> Iterator[Worker]:
    """The worker's first answer says that it is ready to train. The job alone says whether it has FastPath."""
    search_path = os.pathsep.join(entry for entry in sys.path if entry)
    with tempfile.TemporaryDirectory(prefix="fastpath-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "output.txt")
        caches = {name: os.path.join(folder, job.caches, name) for name in _CACHE_VARIABLES} if job.caches else {}
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "lightning_fastpath.bench.worker", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if verbose else output,
                text=True,
                env={**os.environ, **caches, "PYTHONPATH": search_path, VARIABLE: ""},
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
