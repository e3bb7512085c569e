"""State that no guard can see is found by running a graph's call as real Python."""

import functools
import importlib.util
import subprocess
import sysconfig

import pytest
import torch

from lightning_fastpath import FastPath, accelerate
from lightning_fastpath.api import report
from lightning_fastpath.errors import FallbackError
from lightning_fastpath.plain_loop import accelerated
from lightning_fastpath.runtime import audit, policy
from tests.guards.test_state import scaled
from tests.training import ConvNet, Target, Task, batches, compare, fit, prepare_target

EXTENSION = """
#include <Python.h>
static double level = 1;
static PyObject *get(PyObject *self, PyObject *none) { return PyFloat_FromDouble(level); }
static PyObject *set(PyObject *self, PyObject *value) { level = PyFloat_AsDouble(value); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"get", get, METH_NOARGS, NULL}, {"set", set, METH_O, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "knob", NULL, -1, methods};
PyMODINIT_FUNC PyInit_knob(void) { return PyModule_Create(&definition); }
"""


@pytest.fixture(scope="module")
def knob(tmp_path_factory):
    """A real C extension, with a number in a static variable."""
    library = tmp_path_factory.mktemp("extension") / "knob.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-I{sysconfig.get_path('include')}", "-o", library]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("knob", library))


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


def hidden(at, use=lambda value: value):
    """A task whose number changes in step ``at``, behind a cache that nothing marks as suspect."""
    state = {}
    read = functools.cache(lambda: state["value"])

    class Changing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            state["value"] = -1.0 if self.global_step + 1 < at else -2.0
            read.cache_clear()
            read()

    return lambda: Changing(scaled(lambda net: use(read())))


class Turning(Task):
    def __init__(self, net, knob, at):
        super().__init__(net)
        self.turn = lambda: knob.set(1.0 if self.global_step + 1 < at else 0.5)

    def on_train_batch_start(self, batch, batch_idx):
        self.turn()


def test_a_change_inside_a_c_extension_costs_no_step(target, knob):
    fast = compare(lambda: Turning(scaled(lambda net: knob.get()), knob, at=8), target, warns=1, data=batches([4] * 12))
    assert all(words in fast.warnings[0] for words in ("region net", "other arguments to aten.mul", "up to step 7"))
    assert fast.region()["graph_replays"] == 5 and fast.region()["fast_calls"] == 9 and not fast.region()["cuda_graph"]


def test_so_does_one_that_only_a_backward_pass_reads(target, knob):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * knob.get())

    class Net(ConvNet):
        def features(self, x):
            return Scale.apply(super().features(x))

    assert "up to step 6" in compare(lambda: Turning(Net(), knob, at=7), target, warns=1).warnings[0]


USES = {
    "number": lambda value: value / 4,
    "small integer": int,
    "tensor on the host": lambda value: torch.tensor(value / 4),
    "operator": lambda value: torch.ones(()).sin() if value == -1 else torch.ones(()).cos(),
}


@pytest.mark.parametrize("use", USES)
def test_a_change_at_the_start_of_an_epoch_costs_no_step(target, use):
    fast = compare(hidden(at=13, use=USES[use]), target, warns=1, data=batches([4] * 6), max_epochs=3)
    assert "up to step 10" in fast.warnings[0] and fast.region()["graph_replays"] == 10


def test_a_change_in_mid_epoch_is_found_by_the_next_audit_and_corrected(target, monkeypatch):
    monkeypatch.setattr(policy, "EARLY_CALLS", 4)
    monkeypatch.setattr(policy, "audit_interval", lambda _: 16)
    fast = fit(hidden(at=9, use=USES["number"]), FastPath(backend="eager"), target, batches([4] * 18))
    assert len(fast.warnings) == 1 and "up to step 6" in fast.warnings[0]
    assert (fast.region()["graph_replays"], fast.region()["fast_calls"]) == (13, 15)


def test_strict_raises(target):
    with pytest.raises(FallbackError, match="up to step 4"):
        fit(hidden(at=5), FastPath(backend="eager", strict=True), target)


def test_evaluation_neither_evicts_nor_starves_the_graphs_of_training(target):
    model = accelerate(ConvNet().to(target.accelerator), backend="eager")
    x = torch.randn(2, 3, 4, 4, device=target.accelerator)
    session = accelerated.of(model)._run_on(x.device).session
    for _ in range(4):
        captures = session._context.memory.captures
        for _ in range(3):
            model(x).sum().backward()
        with torch.no_grad():
            for _ in range(70):
                model(x)
    assert session._context.memory.captures == captures and not report(model).skipped[3:]
    assert report(model).regions[0].graph_replays == 4 * 73 - 3


@pytest.mark.parametrize("seconds", [0.001, 0.5, 20.0])
def test_audits_take_at_most_a_hundredth_of_a_long_run(seconds, monkeypatch):
    now = 0.0
    monkeypatch.setattr(audit.time, "perf_counter", lambda: now)
    schedule, rounds = audit.AuditSchedule(), []
    for step in range(1, 600_000):
        before = schedule.round
        schedule.step_begins(step, is_training=True)
        if schedule.round != before:
            rounds.append(step)
            schedule.note_audit(seconds)
            now += seconds
        now += 0.01
    assert len(rounds) > 2 and seconds <= 0.01 * 0.01 * (rounds[-1] - rounds[-2])


@pytest.mark.gpu
def test_an_audit_works_in_the_graphs_memory():
    class Watching(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 7:
                torch.cuda.reset_peak_memory_stats()
                self.steady = torch.cuda.memory_reserved()

        def on_train_end(self):
            self.peak = torch.cuda.max_memory_reserved()

    target = Target("cuda", graphs=True)
    fast = compare(Watching, target, tolerance=1e-3, data=batches([16] * 12, side=256))
    fast.assert_fast(target)
    assert fast.model.peak <= fast.model.steady + (32 << 20)


@pytest.mark.gpu
def test_a_tensor_that_an_audit_leaves_behind_is_not_overwritten():
    kept = []
    remember = functools.cache(lambda: kept.append(torch.arange(4096.0, device="cuda")) or 1.0)

    class Clearing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                remember.cache_clear()

    fit(lambda: Clearing(scaled(lambda net: remember())), FastPath(backend="eager"), Target("cuda"))
    assert len(kept) == 2 and torch.equal(kept[1], kept[0])
