"""The search and its plan. Candidates really run and are verified; their times are given, so none depends on luck."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_fastpath import FastPath, accelerate, backends
from lightning_fastpath.api import report
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.runtime import stopwatch
from lightning_fastpath.tune import identity, search
from lightning_fastpath.tune.plans import SavedPlan
from tests.training import ROOT, Block, ConvNet, Task, batches, compare, fit

PLAN = Path("fastpath-plan.json")


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        return super().forward(x) * torch.rand(len(x), 1, 1, 1, device=x.device)


@pytest.fixture
def times(monkeypatch):
    """Milliseconds for eager, no compiler and a compiler. Channels-last and a second thread each halve them."""
    given, measure = {"eager": 100, "plain": 50, "compiled": 70, "calls": 0}, stopwatch.prepared_ms

    def prepared_ms(spec, sample, prepared):
        assert measure(spec, sample, prepared) > 0
        given["calls"] += 1
        kind = "compiled" if prepared.is_compiled else "plain" if prepared.dtypes else "eager"
        return given[kind] / (1 + prepared.program.counts["channels_last"] // 3) / torch.get_num_threads()

    monkeypatch.setattr(stopwatch, "prepared_ms", prepared_ms)
    monkeypatch.setattr(stopwatch, "_MAX_CALLS", 3)
    monkeypatch.setattr(search, "usable_cores", lambda: 1)
    monkeypatch.setattr(search, "find_spec", lambda name: None)  # no Thunder
    for name in backends.BACKENDS:
        monkeypatch.setitem(backends.BACKENDS, name, lambda options: lambda graph, inputs: graph.forward)
    return given


def tuned(**options):
    return fit(Task, FastPath(tune=True, **options))


@pytest.mark.ab_test
def test_the_search_leaves_training_as_it_was_and_its_plan_replays_without_one(times, target, capsys):
    def model():
        return Task(ConvNet(Noisy))

    run = compare(model, target, {"backend": "auto", "tune": True}, tolerance=1e-4)
    run.assert_fast(target)
    assert (run.region()["backend"], run.rewrites["channels_last"]) == ("eager", 3)
    assert "FastPath tunes net" in capsys.readouterr().err and Path(run.report["plan"]).samefile(PLAN)
    (choice,) = SavedPlan.load(PLAN).regions
    assert (choice.backend, choice.ms, choice.eager_ms) == ("eager", 25, 100)

    times["calls"] = 0
    replay = compare(model, target, {"backend": "auto", "plan": PLAN}, tolerance=1e-3, data=batches((4,) * 16))
    assert (replay.region()["backend"], replay.rewrites["channels_last"], times["calls"]) == ("eager", 3, 0)
    assert replay.region()["fast_calls"] == 14 and replay.skipped("timing against eager") == "the plan has decided"


def test_eager_wins_a_tie_and_the_plan_remembers(times):
    times.update(plain=199, compiled=199)
    assert tuned().region()["reason"] == "the search found nothing faster than eager"
    assert fit(Task, FastPath(plan=PLAN)).region()["reason"] == "the plan leaves it to eager"


def test_what_the_user_has_set_is_not_searched_and_wins_over_a_plan(times):
    assert tuned(backend="inductor", channels_last=False).region()["backend"] == "inductor"
    assert "channels_last" not in tuned(channels_last=False).rewrites
    tuned()
    run = fit(Task, FastPath(plan=PLAN, backend="inductor"))
    assert (run.region()["backend"], run.rewrites["channels_last"]) == ("inductor", 3)


def test_the_thread_count_holds_for_the_fit_and_is_put_back(times, monkeypatch):
    class Counting(Task):
        def on_train_epoch_end(self):
            self.threads = torch.get_num_threads()

    monkeypatch.setattr(search, "usable_cores", lambda: 2)
    for options in ({"tune": True}, {"plan": PLAN}):
        run = fit(Counting, FastPath(**options))
        run.assert_fast()
        assert (run.model.threads, torch.get_num_threads()) == (2, 1)


def test_the_budget_ends_the_search(times):
    run = fit(Task, FastPath(tune=1e-6))
    assert run.region()["backend"] == "inductor" and "ran out after 1 of" in run.skipped("the rest of the search")


def test_a_plan_says_what_has_changed(times, monkeypatch):
    def complaint(model=Task, **arguments):
        run = fit(model, FastPath(plan=PLAN), **arguments)
        run.assert_fast()
        assert len(run.warnings) == 1 and run.skipped("trusting the plan")
        return run.warnings[0]

    tuned()
    assert "parameters have changed" in complaint(lambda: Task(ConvNet(lambda: nn.Sequential(Block()))))
    assert "took float32[4, 3, 6, 6] and takes float32[5, 3, 6, 6]" in complaint(data=batches((5,) * 6))
    monkeypatch.setattr(identity, "hardware", lambda device: {"device": "Abacus"})
    assert "and is Abacus" in complaint()


def test_accelerate_tunes_and_replays(times):
    for options in ({"tune": True, "plan": "plans/net.json"}, {"plan": "plans/net.json"}):
        net = accelerate(ConvNet(), **options)
        for _ in range(5):
            net(torch.ones(2, 3, 6, 6)).sum().backward()
        assert [(region.backend, region.status) for region in report(net).regions] == [("eager", "active")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: text.replace('"eager"', '"os.system"'), "backend"),
        (lambda text: text.replace('"threads": 1', '"threads": 100000'), "threads"),
        (lambda text: text.replace('"group_norm": "auto"', '"group_norm": "apex"'), "cannot run here"),
        (lambda text: text + " " * 2**24, "MiB"),
    ],
)
def test_a_bad_plan_is_refused_before_training(times, change, message):
    tuned()
    PLAN.write_text(change(PLAN.read_text()))
    with pytest.raises(ConfigError, match=message):
        fit(Task, FastPath(plan=PLAN))


def test_a_search_does_not_write_over_a_file_that_is_no_plan():
    Path("notes.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"notes\.json"):
        FastPath(tune=True, plan="notes.json")
    assert Path("notes.json").read_text() == "{}"


def test_a_plan_of_format_1_opens_whole():
    path = ROOT / "tests/formats/plan-1.json"
    SavedPlan.load(path).save(PLAN)
    assert json.loads(PLAN.read_text()) == json.loads(path.read_text())


CACHED = """
import torch
from torch._dynamo.utils import counters
from lightning_fastpath import FastPath
from tests.training import ConvNet, Task, fit
model = lambda: Task(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 2, bias=False)))
fit(model, FastPath(), precision="bf16-mixed", limit_train_batches=4).assert_fast()
print("hits", counters["aot_autograd"]["autograd_cache_hit"], "misses", counters["inductor"]["fxgraph_cache_miss"])
"""


def test_a_second_process_compiles_nothing():
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "TORCH_COMPILE_CACHE_KEY_TAG": uuid.uuid4().hex}
    command = [sys.executable, "-c", CACHED]
    first, second = (subprocess.run(command, env=variables, capture_output=True, text=True) for _ in range(2))
    assert first.stdout.endswith("hits 0 misses 2\n"), first.stdout + first.stderr
    assert second.stdout.endswith("hits 1 misses 0\n"), second.stdout + second.stderr
