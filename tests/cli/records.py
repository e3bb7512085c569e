"""Run records that are made up, and the command as a function."""

from lightning_fastpath.cli import main
from lightning_fastpath.runs import Kernel, Measurement, Run


def measurement(ms, name="eager", kernels=None, **fields):
    """Ten rounds within 0.2% of ``ms``."""
    times = tuple(ms * (1 + 0.002 * (-1) ** index) for index in range(10))
    return Measurement(name, times, kernels=tuple(Kernel(*row) for row in (kernels or {}).items()), **fields)


def record(*variants, command="bench", name="model.py:build", swept=None, **environment):
    return Run(command, name, "2026-01-01T00:00:00", {"torch": "2.11", **environment}, variants, swept=swept)


def run(capsys, *words):
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def assert_refused(capsys, *words, saying):
    status, _, error = run(capsys, *words)
    assert status == 2
    assert saying in error
    assert len(error.splitlines()) == 1, error
