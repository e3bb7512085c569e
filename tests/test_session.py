"""A session in a loop of plain PyTorch."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from lightning_fastpath import ThroughputLogger
from lightning_fastpath.metrics.batches import load_of
from lightning_fastpath.metrics.timing import StepClock
from lightning_fastpath.runtime.entry import CacheEntry
from lightning_fastpath.runtime.options import parse_options
from lightning_fastpath.session import Loop, Phase, Session
from tests.training import ROOT, ConvNet, Task, assert_same_weights, batches, compare


def test_it_gives_any_loop_regions_the_fused_optimizer_the_ab_test_and_a_summary(target, clock, monkeypatch):
    run, device = CacheEntry._run, torch.device(target.accelerator, 0 if target.accelerator == "cuda" else None)
    monkeypatch.setattr(CacheEntry, "_run", lambda *args: setattr(clock, "now", clock.now - 0.05) or run(*args))
    monkeypatch.setattr(StepClock, "_mark", lambda self: clock.now)

    def set_up():
        torch.manual_seed(0)
        model = ConvNet().to(device)
        return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    (model, optimizer), (reference, its_optimizer), steps = set_up(), set_up(), StepClock(device)
    session = Session(model, parse_options({"backend": "eager"}), device, Loop(steps, entry_points=["forward"]))
    session.adopt(optimizer)
    for index, (x, y) in enumerate((x.to(device), y.to(device)) for x, y in batches((4,) * 20)):
        steps.batch_begins()
        with session.step():
            loss = F.mse_loss(model(x), y)
        with session.backward():
            loss.backward()
        F.mse_loss(reference(x), y).backward()
        for each in (optimizer, its_optimizer):
            each.step()
            each.zero_grad()
        clock.now += 0.1
        steps.batch_ends(load_of(x), None)
        steps.step_ends(index)
        session.step_ended()
        for _ in range(50 * (index == 15)):
            with session.step(Phase.VALIDATE), torch.no_grad():
                assert "forward" not in vars(model)
    steps.collect(wait=True)
    report = session.report()
    session.close()

    assert_same_weights(model, reference, 1e-4)
    assert session.warmed_up and session.steps == {Phase.TRAIN: 20, Phase.VALIDATE: 50}
    assert [(each.fast_calls, each.graph_replays) for each in report.regions] == [(13, 13 * target.graphs)]
    assert "fused_optimizer" in [each.name for each in report.rewrites] and not optimizer._optimizer_step_pre_hooks
    assert (report.summary.step_ms, report.summary.speed_up) == pytest.approx((50, 2))


def test_it_needs_no_lightning():
    script = "import sys; sys.modules.update(lightning=None, pytorch_lightning=None); import lightning_fastpath.session"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_throughput_logger_that_times_nothing_does_not_stop_the_run():
    class Silent(ThroughputLogger):
        def on_train_start(self, trainer, pl_module):
            pass

    compare(Task, options={"throughput": Silent()}).assert_fast()
