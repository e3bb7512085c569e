"""The report's verdict, and its advice."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torchmetrics import Accuracy

from lightning_fastpath import FastPath
from lightning_fastpath.cli import main
from lightning_fastpath.core.advice import KINDS
from lightning_fastpath.metrics.timing import CallTime
from lightning_fastpath.runtime import payback, stopwatch
from tests.training import ROOT, Block, ConvNet, Task, assert_same_weights, batches, fit, prepare_target
from tests.tune.test_ab_test import costs

__all__ = ["costs"]


def line_of(function, text):
    lines = Path(file := function.__code__.co_filename).read_text().splitlines()
    first = function.__code__.co_firstlineno
    return f"{file}:{next(number for number, line in enumerate(lines, 1) if number >= first and text in line)}"


@pytest.mark.parametrize(("steps", "saved_s"), [(20, -1.375), (60, 0.625)])
def test_the_verdicts_figures_agree(costs, clock, monkeypatch, capsys, steps, saved_s):
    class Slow(Task):
        def on_before_backward(self, loss):
            clock.now += 2.025 * (self.global_step == 2) + 0.01 * (self.global_step > 14)  # the machine slows down

    costs["net"] = -50
    monkeypatch.setattr(stopwatch, "eager_call", lambda *_: payback.CallTime(80, 80))
    run = fit(Slow, FastPath(), data=batches((4,) * steps), logger=(logger := CSVLogger("logs")))
    summary, text = run.report["summary"], str(run.fastpath.report())
    assert (summary["steps"], summary["saved_s"], summary["accelerated_share"]) == pytest.approx((steps, saved_s, 0.8))
    assert text.splitlines()[1:5] == [f"  {line}" for line in run.report["verdict"]]
    assert "50.0 ms against 100.0" in run.report["verdict"][0] and "latest steps: 60.0 ms" in text
    assert ("lost 1.4 s in 20 steps, warm-up included. It would be ahead from step 48." in text) == (saved_s < 0)
    assert ("paid off at step 48" in text) == (saved_s > 0)

    main(["report", logger.log_dir, "--html", "page.html"])
    page = Path("page.html").read_text()
    assert page.index("<h2>") == page.index("<h2>Verdict") < page.index("2.00x eager: a step took")


@pytest.mark.parametrize(("graph_ms", "wait_ms", "limit"), [(45, 0, "device"), (10, 0, "host"), (45, 30, "data")])
def test_it_says_what_limits_the_step(costs, clock, monkeypatch, graph_ms, wait_ms, limit):
    def slowly(batch):
        clock.now += wait_ms / 1e3
        return batch

    costs["net"] = -50
    monkeypatch.setattr(stopwatch, "tier_times", lambda *_: (payback.UNKNOWN, graph_ms))
    data = torch.utils.data.DataLoader(batches((4,) * 20).dataset, batch_size=None, collate_fn=slowly)
    run = fit(Task, FastPath(), prepare_target("simulated", monkeypatch), data)
    assert run.report["summary"]["limited_by"] == limit and limit in run.report["verdict"][-1]


def test_a_checkpoint_of_weights_alone_is_timed_and_not_counted(costs, clock):
    class Saving(Task):
        def on_save_checkpoint(self, checkpoint):
            clock.now += 7

    saving = ModelCheckpoint(save_weights_only=True, every_n_train_steps=4)
    run = fit(Saving, FastPath(), data=batches((4,) * 6), callbacks=lambda: [saving], enable_checkpointing=True)
    assert run.report["summary"]["checkpoint_s"] == pytest.approx(7) and run.report["summary"]["warm_up_s"] < 1
    assert "save_checkpoint" not in vars(run.trainer)


def test_the_options_that_it_names_give_eagers_bits():
    arguments = {"precision": "bf16-mixed"}
    text = str(fit(Task, FastPath(backend="aot_eager", channels_last=True), **arguments).fastpath.report())
    assert "the fused optimizer rounds differently too" in text
    options = eval(f"dict({re.search('bits, set (.*)', text)[1]})")
    assert options == {"backend": "eager", "channels_last": False, "optimizer": False}
    exact = fit(Task, FastPath(**options), **arguments)
    exact.assert_fast()
    assert_same_weights(exact.model, fit(Task, **arguments).model, 0)
    assert "bits" not in str(exact.fastpath.report())


class Counting(Block):
    calls = 0

    def forward(self, x):
        x = super().forward(x)
        self.calls += 1
        return x


class Printing(Block):
    def forward(self, x):
        x = super().forward(x)
        print(end="")
        return x


class Hooking(Block):
    def forward(self, x):
        x = super().forward(x)
        x.register_hook(lambda gradient: None)
        return x


class Drawing(Block):
    def forward(self, x):
        x = super().forward(x)
        return x + torch.rand((), generator=torch.Generator())


class Reading(Block):
    def forward(self, x):
        x = super().forward(x)
        return x * (x.mean().item() * 1e-3 + 1)


@pytest.mark.parametrize(
    ("block", "code", "text"),
    [
        (Counting, "side-effect", "+= 1"),
        (Printing, "side-effect", "print("),
        (Hooking, "backward-hook", "register_hook"),
        (Drawing, "own-random", "torch.rand"),
        (Reading, "value-read", ".item()"),
    ],
)
def test_a_fallback_has_the_users_line_a_cost_and_a_code_and_its_kind_is_one_row(monkeypatch, block, code, text):
    run = fit(lambda: Task(ConvNet(block)), FastPath(backend="eager"), prepare_target("simulated", monkeypatch))
    row = run.fastpath.report().fallbacks[0]
    assert ("no CUDA graph" if code == "value-read" else "parts run one by one") in row.cost
    assert (row.code, row.line) == (code, line_of(block.forward, text)) and "net" in row.paths
    printed = str(run.fastpath.report())
    assert printed.count(f"[{code}] in net") == 1 and f"at: {row.line}\n    cost: " in printed
    assert len(row.paths) > 1 or code == "value-read"


def test_the_lines_at_which_the_step_waits_for_the_device_are_named(target):
    class Waiting(Task):
        def loss(self, x, y):
            output = self.net(x)
            self.log("largest", output.max().item())
            self.accuracy(output.detach(), (y > 0).long())
            return (output - y).square().mean()

    def make():
        task = Waiting(ConvNet(Reading))
        task.accuracy = Accuracy("binary")
        return task

    found = re.findall(r"\S+:\d+", fit(make, FastPath(backend="eager"), target).cause("wait for the device"))
    assert found == [line_of(Waiting.loss, text) for text in (".item()", "self.accuracy(")] * target.graphs
    assert not fit(Task, FastPath(backend="eager"), target).cause("wait for the device")


def test_a_fallback_counts_the_operators_at_stake_and_the_largest_comes_first(monkeypatch):
    class Long(Printing):
        def forward(self, x):
            return super().forward(x).sin().cos().sin().cos()

    def rows(*blocks):
        net = ConvNet()
        net.blocks = nn.ModuleList(block() for block in blocks)
        run = fit(lambda: Task(net), FastPath(backend="eager"), target, batches((4,) * 12))
        return {row.code: row for row in run.fastpath.report().fallbacks}, str(run.fastpath.report())

    target = prepare_target("simulated", monkeypatch)
    (short, _), (long, printed) = rows(Drawing, Printing), rows(Drawing, Long)
    assert list(short) == ["own-random", "side-effect"] and list(long) == ["side-effect", "own-random"]
    assert long["side-effect"].operators == short["side-effect"].operators + 4
    assert long["own-random"].operators == short["own-random"].operators
    assert f"its own code in eager ({long['side-effect'].operators} operators in a forward pass)" in printed


def test_a_fallback_that_was_timed_says_what_it_takes_of_a_step(monkeypatch):
    monkeypatch.setattr(stopwatch, "eager_call", lambda *_: CallTime(7.0, 7.0))

    class Twice(Task):
        def loss(self, x, y):
            return super().loss(x, y) + super().loss(-x, y)

    target = prepare_target("simulated", monkeypatch)
    report = fit(lambda: Twice(ConvNet(Reading)), FastPath(backend="eager"), target).fastpath.report()
    (row,) = report.fallbacks
    assert 12 <= row.step_ms <= 14 and f"each kernel ({row.step_ms:.1f} ms of a step, " in str(report)


def test_a_fix_can_be_pasted():
    class Penalized(Task):
        def loss(self, x, y):
            (gradient,) = torch.autograd.grad(self.net(x.requires_grad_()).sum(), x, create_graph=True)
            return gradient.square().mean()

    make = lambda: Penalized(nn.Sequential(nn.Flatten(), nn.Linear(108, 2), nn.Tanh()))  # noqa: E731
    (row,) = fit(make, FastPath(backend="eager")).fastpath.report().fallbacks
    assert (row.code, row.cost) == ("other-backward", "it runs in eager")
    fixed = fit(make, eval(row.fix))
    assert not fixed.warnings and not fixed.report["fallbacks"]


def test_a_run_without_trouble_has_no_fallback(target):
    assert not fit(Task, FastPath(backend="aot_eager"), target).report["fallbacks"]


def test_the_troubleshooting_page_explains_each_code():
    headings = re.findall(r"^## (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert headings == [kind.code for kind in KINDS]


@pytest.mark.parametrize(("step_ms", "paid_off"), [(9.99, None), (9.0, 11)])
def test_a_gain_within_the_noise_promises_no_step_at_which_it_pays_off(step_ms, paid_off):
    from lightning_fastpath.metrics.summary import _paid_off_at

    assert _paid_off_at([20.0], 10.0, step_ms) == paid_off
