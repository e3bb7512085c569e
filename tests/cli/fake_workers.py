"""Workers of the harness that have no process."""

from contextlib import contextmanager

from lightning_fastpath.bench import rounds


class FakeWorker:
    pid = None

    def __init__(self, job, step_ms, on_request):
        self.job, self.step_ms, self.on_request = job, step_ms, on_request

    def answer(self):
        return {}

    def ask(self, request):
        self.on_request(self.job, request)
        warm_up = {"warm_up_s": 1, "is_warm": True, "environment": {}, "report": None}
        return {**warm_up, "phases_ms": {"forward": self.step_ms}, "samples": None, "memory_gib": None, "host_ms": 1}


def install(monkeypatch, on_request):
    """Gives the names that are alive, and those that were after each start. The nth worker's step takes n ms."""
    alive, history = [], []

    @contextmanager
    def started(job, verbose):
        alive.append(job.name)
        history.append("".join(alive))
        try:
            yield FakeWorker(job, len(history), on_request)
        finally:
            alive.remove(job.name)

    monkeypatch.setattr(rounds, "started", started)
    return alive, history
