"""The A/B test against eager, on a clock that each region advances by a known amount."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath, backends
from lightning_fastpath.core import earlier_runs
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.metrics import timing
from lightning_fastpath.runs import Run
from lightning_fastpath.runtime import entry, region
from lightning_fastpath.runtime.audit import Auditor
from lightning_fastpath.runtime.entry import CacheEntry
from lightning_fastpath.tune import ab_schedule
from lightning_fastpath.tune.ab_test import ABTest
from tests.training import ConvNet, Scalars, Target, Task, assert_same_weights, batches, compare, fit, prepare_target

LONG = (4,) * 170


@pytest.fixture
def costs(clock, monkeypatch):
    """An eager step takes 100 ms. A fast call of a region adds the milliseconds listed for its path."""
    added, run = {}, CacheEntry._run

    def costly(self, *args):
        clock.now += added.get(self.spec.path, 0) / 1e3
        return run(self, *args)

    monkeypatch.setattr(CacheEntry, "_run", costly)
    monkeypatch.setattr(Task, "on_after_backward", lambda self: setattr(clock, "now", clock.now + 0.1))
    monkeypatch.setattr(timing.StepClock, "_mark", lambda self: clock.now)  # on a GPU too
    monkeypatch.setitem(backends.BACKENDS, "inductor", lambda options: lambda graph, inputs: graph.forward)
    return added


class Two(Task):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))

    def loss(self, x, y):
        return F.mse_loss(self.head(self.net(x)), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-3)


def statuses(run):
    return {each["path"]: each["status"] for each in run.report["regions"]}


def test_a_clear_win_stays_after_one_round_and_training_is_eagers(costs, target):
    costs["net"] = -50
    run = compare(Two, target, {"backend": "auto"}, data=batches((4,) * 20), tolerance=1e-4)
    run.assert_fast(target)
    assert run.region()["fast_calls"] == 20 - 2 - (ab_schedule.TIMED_STEPS + 1)
    assert run.rewrites["fused_optimizer"] == 1
    summary = run.report["summary"]
    assert (summary["step_ms"], summary["eager_step_ms"], summary["speed_up"]) == pytest.approx((50, 100, 2))


@pytest.mark.parametrize("added", [0, -2, 40])
def test_a_tie_or_a_loss_goes_to_eager(costs, added):
    costs["net"] = added
    run = compare(Two, options={"backend": "auto", "strict": True}, data=batches(LONG), tolerance=1e-3)
    assert statuses(run) == {"net": "fallback", "head": "fallback"}
    assert "gains nothing" in run.region()["reason"] and "gains nothing" in run.skipped("fused_optimizer")
    assert (run.report["summary"]["step_ms"], run.report["summary"]["speed_up"]) == pytest.approx((100, 1))
    assert "_init_group" not in vars(run.trainer.optimizers[0])


@pytest.mark.parametrize("gain", [10, 30])
def test_only_the_region_that_loses_is_dropped(costs, gain):
    costs.update(net=-gain, head=15)
    run = fit(Two, FastPath(), data=batches(LONG))
    assert statuses(run) == {"net": "active", "head": "fallback"}
    assert run.report["summary"]["step_ms"] == pytest.approx(100 - gain)


@pytest.mark.parametrize("ranks", [1, 2])
def test_preparing_new_sizes_during_the_ab_test_is_not_held_against_it(costs, clock, target, monkeypatch, ranks):
    def slowed(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (setattr(clock, "now", clock.now + 1), function(*args))[1])

    slowed(region, "analyze_call")
    slowed(entry, "prepare")
    slowed(graphs.CUDAGraphs, "capture")
    start = ABTest.__init__
    monkeypatch.setattr(ABTest, "__init__", lambda self, run, _, collect: start(self, run, ranks, collect))
    costs["net"] = -50
    sizes = [4] * (3 if ranks == 1 else 16) + [2, 3, 2, 3, 4, 5, 6, 7] * 12
    run = fit(Task, FastPath(optimizer=False), target, batches(sizes))
    run.assert_fast(target)
    if ranks == 1:
        assert run.report["summary"]["speed_up"] == pytest.approx(2) and run.report["summary"]["warm_up_s"] > 8
    else:
        assert "new kinds of call" in run.skipped("timing against eager")


@pytest.mark.parametrize("ranks", [1, 2])
def test_audits_are_not_held_against_a_region(costs, clock, monkeypatch, ranks):
    audit, start = Auditor.audit, ABTest.__init__
    monkeypatch.setattr(Auditor, "audit", lambda *args: (setattr(clock, "now", clock.now + 1), audit(*args))[1])
    monkeypatch.setattr(ABTest, "__init__", lambda self, run, _, collect: start(self, run, ranks, collect))
    costs["net"] = -50
    run = fit(Task, FastPath(optimizer=False), prepare_target("simulated", monkeypatch), batches((4,) * 64))
    assert clock.now > 64 * 0.05 + 4 and run.report["summary"]["speed_up"] == pytest.approx(2)


@pytest.mark.parametrize(("added", "status"), [(-5, "active"), (300, "fallback")])
def test_where_sizes_vary_only_a_loss_in_every_round_counts(costs, clock, added, status):
    class Uneven(Task):
        def loss(self, x, y):
            clock.now += 0.03 * (self.global_step < 13)  # FastPath's first turn meets the longest batches
            return super().loss(x, y)

    costs["net"] = added
    run = fit(Uneven, FastPath(optimizer=False), data=batches(range(2, 62)))
    assert statuses(run) == {"net": status}
    assert (run.report["summary"]["eager_step_ms"] is None) == (status == "active")
    assert ("differ in size" in run.skipped("timing against eager")) == (status == "active")


def test_where_sizes_vary_the_optimizer_does_not_go_with_a_region_that_loses(costs):
    costs["net"] = 300
    run = fit(Task, FastPath(), data=batches(range(2, 112)))
    assert statuses(run) == {"net": "fallback"} and run.report["summary"]["speed_up"] == pytest.approx(1)
    assert run.rewrites["fused_optimizer"] == 1 and not run.skipped("fused_optimizer")


@pytest.mark.parametrize("options", [{"backend": "inductor"}, {"regions": ["net"]}, {"channels_last": True}])
def test_what_the_user_names_stays_with_a_warning(costs, options):
    costs["net"] = 100
    run = fit(Task, FastPath(optimizer=False, **options), data=batches((4,) * 20))
    run.assert_fast()
    assert len(run.warnings) == 1 and "0.50x the speed of eager" in run.warnings[0]


@pytest.mark.parametrize(("added", "status", "speed_up"), [(-50, "active", 2), (40, "fallback", 1)])
def test_the_next_run_takes_the_verdict_without_eagers_turns(costs, added, status, speed_up):
    costs["net"] = added
    first, second = (fit(Task, FastPath(optimizer=False), data=batches((4,) * steps)) for steps in (20, 14))
    assert statuses(first) == statuses(second) == {"net": status} and not first.skipped("timing against eager")
    assert "an earlier run" in second.skipped("timing against eager")
    assert second.region()["fast_calls"] == 12 if status == "active" else "0.71x" in second.region()["reason"]
    assert second.report["summary"]["speed_up"] == pytest.approx(speed_up)


@pytest.mark.parametrize("change", ["speed", "sizes", "model", "options", "torch", "damage", "zeros", "no caches"])
def test_a_verdict_that_may_not_hold_is_found_anew(costs, monkeypatch, change):
    make, options, sizes, costs["net"] = Task, {"optimizer": False}, (4,) * 26, 40
    fit(make, FastPath(**options), data=batches(sizes))
    (saved,) = earlier_runs.folder().iterdir()
    match change:
        case "speed":
            costs["net"] = -50
        case "sizes":
            sizes = (5,) * 26
        case "model":
            make = lambda: Task(nn.Sequential(ConvNet(), nn.Tanh()))  # noqa: E731
        case "options":
            options["optimizer"] = "torch"
        case "torch":
            monkeypatch.setattr(torch, "__version__", "2.13.9")
        case "damage":
            saved.write_bytes(saved.read_bytes()[:40])
        case "zeros":
            saved.write_text(json.dumps({**json.loads(saved.read_text()), "all_on_ms": 0}))
        case "no caches":
            monkeypatch.setattr(earlier_runs, "config", SimpleNamespace(force_disable_caches=True))
    second = fit(make, FastPath(**options), data=batches(sizes))
    assert "earlier run" not in second.skipped("timing against eager") and second.report["summary"]["eager_step_ms"]
    assert statuses(second) == {"net": "active" if change == "speed" else "fallback"}
    third = fit(make, FastPath(**options), data=batches(sizes))
    assert ("earlier run" in third.skipped("timing against eager")) == (change != "no caches")


def test_a_deterministic_run_does_not_depend_on_the_clock(costs):
    costs["net"] = 100
    try:
        run = fit(Task, FastPath(), data=batches((4,) * 20), deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert run.region()["fast_calls"] == 18 and "deterministic" in run.skipped("timing against eager")


def test_a_slow_loader_is_named_and_hides_no_gain(costs, clock):
    def slowly(batch):
        clock.now += 0.95
        return batch

    costs["net"] = -50
    data = torch.utils.data.DataLoader(batches((4,) * 20).dataset, batch_size=None, collate_fn=slowly)
    run = fit(Task, FastPath(), data=data)
    run.assert_fast()
    assert "it is the limit: 95% of a step" in run.cause("data loader")
    assert run.report["summary"]["speed_up"] == pytest.approx(1.05)


def test_the_summary_is_printed_and_goes_to_tensorboard_and_a_record(costs, clock, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Slow(Task):
        def on_before_backward(self, loss):
            clock.now += 2.025 * (self.global_step == 2)

        def validation_step(self, batch, batch_idx):
            clock.now += 5

        def val_dataloader(self):
            return batches([1])

        def on_save_checkpoint(self, checkpoint):
            clock.now += 7

    costs["net"] = -50
    board = TensorBoardLogger("logs")
    checkpoints = {"callbacks": lambda: [ModelCheckpoint()], "enable_checkpointing": True}
    run = fit(Slow, FastPath(), data=batches((4,) * 20), logger=board, precision="bf16-mixed", **checkpoints)
    summary = run.report["summary"]
    assert (summary["warm_up_s"], summary["validation_s"], summary["checkpoint_s"]) == pytest.approx((2.275, 5, 7))
    assert summary["paid_off_at_step"] == 2 + 5 + 41  # eager steps, and those that make up for 2,025 ms
    assert 0 <= summary["largest_difference"] < 0.05 and summary["peak_memory_gib"] > 0
    line = "2.00x eager: a step took 50.0 ms against 100.0 when both were timed."
    assert line in capsys.readouterr().out
    (text,) = EventAccumulator(board.log_dir).Reload().Tensors("fastpath/report/text_summary")
    assert line in text.tensor_proto.string_val[0].decode()
    (saved,) = Run.load(board.log_dir).variants
    assert saved.step_ms == pytest.approx([50] * 7) and saved.samples_per_step == 4
    assert saved.report["regions"] == json.loads(json.dumps(run.report["regions"]))


def test_the_reported_difference_is_the_one_that_was_verified():
    def slightly_off(graph, inputs):
        return lambda *args: [output * 1.004 for output in graph(*args)]

    linear = lambda: Task(nn.Sequential(nn.Flatten(), nn.Linear(108, 2)))  # noqa: E731
    run = fit(linear, FastPath(backend=slightly_off), precision="bf16-mixed")
    run.assert_fast()
    assert run.report["summary"]["largest_difference"] == pytest.approx(0.004, rel=0.5)


def test_runs_whose_logger_has_no_folder_of_its_own_keep_their_records_apart():
    for version in ("a1", 2):
        logger = type("Hosted", (Scalars,), {"save_dir": "logs", "version": version})()
        fit(Task, FastPath(backend="eager"), logger=logger)
    assert all(Run.load(f"logs/scalars/{folder}").command == "fit" for folder in ("a1", "version_2"))


def test_a_record_that_cannot_be_written_costs_only_a_warning(tmp_path):
    board = TensorBoardLogger("logs", version=0)
    (tmp_path / board.log_dir / "fastpath-run.json" / "fastpath-run.json").mkdir(parents=True)
    run = fit(Task, FastPath(backend="eager"), logger=board)
    assert len(run.warnings) == 1 and "could not save" in run.warnings[0]
    assert_same_weights(run.model, fit(Task).model)


def verdict_of(speed, noise, seed, in_step=False):
    generator, script = random.Random(seed), ab_schedule.schedule(["net"], frozenset(), in_step)
    turns = [next(script)]
    try:
        while True:
            times = [
                generator.lognormvariate(0, noise) / (1 if turns[-1] else speed) for _ in range(ab_schedule.TIMED_STEPS)
            ]
            turns.append(script.send([timing.StepTime(0, each, 0) for each in times]))
    except StopIteration as end:
        return end.value, turns


@pytest.mark.parametrize(("speed", "fewest", "most"), [(0.95, 0, 1), (1.0, 0, 15), (1.15, 198, 200)])
def test_noise_seldom_keeps_a_loser_or_drops_a_winner(speed, fewest, most):
    assert fewest <= sum(not verdict_of(speed, 0.04, seed)[0].dropped for seed in range(200)) <= most


def test_ranks_take_the_same_turns_whatever_each_measures():
    assert verdict_of(3, 0.1, 0, in_step=True)[1] == verdict_of(1, 0.1, 1, in_step=True)[1]


@pytest.mark.gpu
@pytest.mark.ab_test
def test_eagers_turn_needs_no_memory_beside_the_graphs():
    def peak(fastpath):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run = fit(lambda: Task(ConvNet()), fastpath, Target("cuda"), data=batches((16,) * 16, side=512))
        return run, torch.cuda.max_memory_reserved()

    (_, eager), (run, ours) = peak(None), peak(FastPath(backend="eager"))
    assert run.report["summary"]["eager_step_ms"] and run.region()["graph_replays"]
    assert ours < 1.5 * eager
