"""The log, strict mode's causes, and the named ranges in a profile."""

import gc
import logging
import traceback
import weakref

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from lightning_fastpath import FastPath, backends
from lightning_fastpath.core.log import StateMachine
from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.errors import FallbackError
from lightning_fastpath.runtime.region_log import RegionLog
from tests.runtime.test_faults import BACKENDS, exact
from tests.runtime.test_new_paths import GROWING, Late
from tests.training import CPU, ConvNet, Task, batches, compare, fit, prepare_target


class Ours(Exception):
    pass


def failing(*_):
    raise Ours("planted")


def failing_after(calls):
    made = []

    def compiler(graph, example_inputs):
        return lambda *args: failing() if len(made.append(1) or made) > calls else graph(*args)

    return compiler


def in_the_compiler(monkeypatch):
    return Task, {"backend": failing}, {}


def in_a_later_call(monkeypatch):
    return Task, {"backend": failing_after(8)}, {}


def in_later_backward_passes(monkeypatch):
    return Task, {"backend": aot_autograd(fw_compiler=exact, bw_compiler=failing_after(6))}, {}


def in_compiling_a_later_path(monkeypatch):
    def backend(graph, example_inputs):
        return failing() if "tanh" in graph.code else graph.forward

    return lambda: Task(Late(lambda _, y: y.tanh())), {"backend": backend}, {"data": batches(GROWING)}


def in_the_capture(monkeypatch):
    target = prepare_target("simulated", monkeypatch)
    monkeypatch.setattr(capture, "recording", failing)
    return Task, {"backend": "eager"}, {"target": target}


def in_a_later_capture(monkeypatch):
    class Twice(Task):
        def loss(self, x, y):
            if self.global_step == 4:
                monkeypatch.setattr(capture, "recording", failing)
            return super().loss(x, y) + (super().loss(x + 1, y) if self.global_step >= 4 else 0)

    return Twice, {"backend": "eager", "cuda_graphs": True}, {"target": prepare_target("simulated", monkeypatch)}


def in_the_analysis(monkeypatch):
    monkeypatch.setattr("lightning_fastpath.analysis.call.note_hidden_work", failing)
    return Task, {"backend": "eager"}, {}


FAULTS = [
    in_the_compiler,
    in_a_later_call,
    in_later_backward_passes,
    in_compiling_a_later_path,
    in_the_capture,
    in_a_later_capture,
    in_the_analysis,
]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "lightning_fastpath")
    return caplog


@pytest.mark.parametrize("plant", FAULTS)
def test_strict_raises_from_the_original_exception(plant, monkeypatch):
    model, options, arguments = plant(monkeypatch)
    with pytest.raises(FallbackError, match="planted") as raised:
        fit(model, FastPath(strict=True, **options), **arguments)
    assert type(raised.value.__cause__) is Ours
    frames = traceback.extract_tb(raised.value.__cause__.__traceback__)
    assert plant is in_compiling_a_later_path or frames[-1].name == "failing"


@pytest.mark.parametrize("plant", FAULTS)
def test_a_swallowed_exception_is_logged_with_its_traceback(plant, monkeypatch, log):
    model, options, arguments = plant(monkeypatch)
    assert fit(model, FastPath(**options), **arguments).warnings
    assert 'raise Ours("planted")' in log.text
    assert {record.levelno for record in log.records if record.name == "lightning_fastpath"} == {logging.DEBUG}


def test_strict_raises_from_a_mismatch_too():
    with pytest.raises(FallbackError) as raised:
        fit(Task, FastPath(backend=BACKENDS["wrong forward"][0], strict=True))
    assert "output 0 differs" in str(raised.value.__cause__)


def test_without_strict_no_traceback_keeps_the_tensors_of_a_failed_attempt():
    seen = []

    def backend(graph, example_inputs):
        def run(*args):
            activation = torch.ones(3)
            seen.append(weakref.ref(activation))
            failing()

        return run

    class Checking(Task):
        def on_train_epoch_end(self):
            gc.collect()
            self.alive = [each() is not None for each in seen]

    assert set(fit(Checking, FastPath(backend=backend)).model.alive) == {False}


@pytest.mark.ab_test
def test_each_change_of_state_is_logged_and_the_log_changes_nothing(log, clock, monkeypatch):
    class Pair(ConvNet):
        def forward(self, x):
            return super().forward(x), self.stem(x)

    class First(Task):
        def loss(self, x, y):
            return (self.net(x)[0] - y).square().mean()

    monkeypatch.setitem(backends.BACKENDS, "inductor", lambda options: exact)
    # On a clock that stands still, eager wins.
    compare(lambda: First(Pair()), CPU, {"backend": "auto"}, 1e-3, data=batches((4,) * 130))
    changes = [record.getMessage().partition(" (")[0] for record in log.records if record.name == "lightning_fastpath"]
    assert [each for each in changes if not each.startswith("A/B test")] == [
        "SGD: Unfused -> FusedOptimizer",
        "net: Dispatching",
        "net, entry 0: Cold",
        "net, entry 0: Cold -> Probing",
        "net, entry 0: Probing -> Active",
        "SGD: FusedOptimizer -> Unfused",
        "net: Dispatching -> Dropped",
    ]
    turns = [each.removeprefix("A/B test: ") for each in changes if each.startswith("A/B test")]
    assert (turns[:2], turns[-1]) == (["WarmingUp -> Switching", "Switching -> Timing"], "Timing -> Steady")


def test_a_profile_names_regions_guards_replays_and_the_optimizer(target):
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    class Profiled(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in (5, 7):
                profile.start() if batch_idx == 5 else profile.stop()

    compare(Profiled, target).assert_fast(target)
    ranges = {event.key: event.count for event in profile.key_averages() if event.key.startswith("FastPath: ")}
    names = ["region net", "guards", "optimizer guards", "optimizer"]
    names += ["replay forward", "replay backward"] * target.graphs
    assert ranges.pop("FastPath: audit", 0) == target.graphs
    assert ranges == {f"FastPath: {name}": 2 for name in names}


def test_no_decision_reads_a_sentence_or_the_reports_counters(monkeypatch):
    def states():
        moves = []
        with monkeypatch.context() as patch:
            move = StateMachine.move
            patch.setattr(StateMachine, "move", lambda self, *args: moves.append(type(args[0])) or move(self, *args))
            for plant in (in_a_later_call, in_later_backward_passes, in_the_compiler):
                model, options, arguments = plant(patch)
                compare(model, CPU, options, warns=1, **arguments)
        return moves

    expected = states()
    monkeypatch.setattr(Reason, "__str__", lambda self: "?")
    monkeypatch.setattr(RegionLog, "count_fast_call", lambda self, replayed: None)
    assert states() == expected and len(expected) > 6
