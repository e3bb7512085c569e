"""A run spends only what its remaining steps can repay. The times of calls and steps are given."""

import gc
import weakref
from concurrent.futures import Future

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath
from lightning_fastpath.integrations.lightning.progress import Progress
from lightning_fastpath.metrics import timing
from lightning_fastpath.metrics.timing import CallTime
from lightning_fastpath.runtime import background, payback, policy, prepare, stopwatch
from lightning_fastpath.workers import pool
from tests.cudagraphs.test_breaks import rows
from tests.runtime.test_background import cold, one_layer, target, two_kinds
from tests.training import Task, compare, fit

__all__ = ["cold", "target"]
pytestmark = pytest.mark.workers
AUTO = {"backend": "auto"}


@pytest.fixture
def given(clock, cold, monkeypatch):
    """In milliseconds. A job is noted by the region that sent it, and is never done."""
    given = {"eager": CallTime(100, 100), "net": 20, "step": 20, "steps left": 10**6, "jobs": []}
    measure = stopwatch.eager_call
    monkeypatch.setattr(stopwatch, "eager_call", lambda *args: measure(*args) and given["eager"])
    monkeypatch.setattr(stopwatch, "tier_times", lambda spec, *_: (payback.UNKNOWN, given[spec.path]))
    monkeypatch.setattr(payback, "PREPARATIONS_PER_COMPILE", 0)
    monkeypatch.setattr(Progress, "batches_left", lambda self: given["steps left"])
    monkeypatch.setattr(timing.StepClock, "_mark", lambda self: clock.now)
    monkeypatch.setattr("lightning_fastpath.integrations.lightning.meter.SECONDS_BETWEEN_READINGS", 0)
    monkeypatch.setattr(Task, "on_after_backward", lambda _: setattr(clock, "now", clock.now + given["step"] / 1e3))
    monkeypatch.setattr(pool.Workers, "submit", lambda workers, job: given["jobs"].append(job) or Future())
    return given


@pytest.mark.parametrize(
    ("host_ms", "steps", "is_prepared"), [(100, 90, False), (100, 110, True), (40, 280, False), (40, 320, True)]
)
def test_a_capture_takes_longer_to_repay_where_the_device_is_the_limit(target, given, host_ms, steps, is_prepared):
    given.update({"eager": CallTime(host_ms, 100), "steps left": steps})
    fast = compare(one_layer, target, AUTO, data=rows(6))
    assert fast.region()["graph_replays"] == 4 * is_prepared and not fast.skipped("some calls")
    if not is_prepared:
        assert f"The host takes {host_ms} ms of a call's 100 ms" in fast.region()["reason"]
        assert f"in the {steps} steps that are left" in fast.region()["reason"]


@pytest.mark.parametrize("wish", [{"regions": ["net"]}, {"cuda_graphs": True}, {"strict": True}])
def test_what_the_user_asks_for_is_captured_however_short_the_run(target, given, wish):
    given["steps left"] = 1
    compare(one_layer, target, AUTO | wish, data=rows(6)).assert_fast(target)


@pytest.mark.parametrize(
    ("step_ms", "steps", "reason"),
    [(20, 1500, "about 8 s, and save about 7.5 s"), (20, 1700, None), (80, 6000, "busy for 25%"), (80, 7000, None)],
)
def test_a_compile_is_worth_less_where_the_device_idles(target, given, step_ms, steps, reason):
    given.update({"step": step_ms, "steps left": steps})
    fast = compare(one_layer, target, AUTO, 2e-4, data=rows(10))
    fast.assert_fast(target)
    assert (reason or "still being") in fast.skipped("the compiler") and bool(given["jobs"]) == (reason is None)


@pytest.mark.parametrize(("head_ms", "order"), [(60, ["head", "net"]), (10, ["net", "head"])])
def test_the_compile_that_gains_most_goes_first(target, given, monkeypatch, head_ms, order):
    traced, advance = [], background.BackgroundCompile.advance
    monkeypatch.setattr(
        background.BackgroundCompile, "advance", lambda *args: traced.append(args[1].path) or advance(*args)
    )
    given["head"] = head_ms
    fit(Two, FastPath(), target, rows(12))
    assert traced == order


@pytest.mark.parametrize(("steps", "is_timed"), [(190, False), (210, True)])
def test_the_ab_tests_eager_steps_count_as_a_cost(target, given, steps, is_timed):
    given["steps left"] = steps
    fast = fit(one_layer, FastPath(cuda_graphs=True, optimizer=False), target, rows(20))
    assert (fast.region()["fast_calls"] < 18) == is_timed
    assert ("5 steps in eager would cost about 0.4 s" in fast.skipped("timing against eager")) != is_timed


@pytest.mark.parametrize(("capturing_seconds", "is_timed"), [(0, True), (5, False)])
def test_so_does_capturing_each_size_again(target, given, monkeypatch, capturing_seconds, is_timed):
    note = payback.Forecast.note_work
    monkeypatch.setattr(payback.Forecast, "note_work", lambda self, _: note(self, capturing_seconds))
    given["steps left"] = 1500
    sizes = [3 + step % 5 for step in range(60)]
    pairs = torch.utils.data.DataLoader([(torch.randn(size, 8), torch.randn(size, 8)) for size in sizes], None)
    fast = fit(one_layer, FastPath(cuda_graphs=True, optimizer=False), target, pairs)
    assert fast.region()["graph_replays"]
    assert ("steps in eager would cost" in fast.skipped("timing against eager")) != is_timed


def test_the_steps_that_are_left_are_those_of_all_epochs(target):
    fast = compare(one_layer, target, AUTO, data=rows(10), max_epochs=2)
    assert "in the 18 steps that are left" in fast.region()["reason"]


class Two(Task):
    def __init__(self):
        super().__init__(one_layer().net)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())

    def loss(self, x, y):
        return F.mse_loss(self.head(self.net(x)), y)


@pytest.mark.parametrize(("seconds", "waits", "replays"), [(0, False, [4, 3]), (0, True, [4, 4]), (600, False, [4, 4])])
def test_once_a_step_is_held_up_the_next_region_is_prepared_a_step_later(
    target, given, monkeypatch, seconds, waits, replays
):
    monkeypatch.setattr(policy, "PREPARING_SECONDS", seconds)
    given["head"] = 20
    fast = compare(Two, target, AUTO | {"wait_for_compiler": waits}, 2e-4, data=rows(6))
    assert [fast.region(path)["graph_replays"] for path in ("net", "head")] == replays


@pytest.mark.parametrize(("waits", "replays"), [(False, 5), (True, 6)])
def test_a_first_tier_whose_kernels_take_long_is_verified_a_step_later(target, given, monkeypatch, waits, replays):
    monkeypatch.setattr(policy, "KERNEL_SECONDS", 0)
    fast = compare(two_kinds, target, AUTO | {"wait_for_compiler": waits}, 2e-4, data=rows(8))
    assert fast.region()["graph_replays"] == replays and fast.region()["verified"] and not fast.warnings


def test_a_postponed_preparation_lets_go_of_its_program_at_once(target, given, monkeypatch):
    def noting(program, *more):
        programs.append(weakref.ref(program))
        compile_program(program, *more)

    programs, alive, compile_program = [], [], prepare.compile_program
    monkeypatch.setattr(policy, "KERNEL_SECONDS", 0)
    monkeypatch.setattr(prepare, "compile_program", noting)
    monkeypatch.setattr(Task, "on_train_batch_end", lambda *_: alive.append([bool(each()) for each in programs]))
    gc.disable()
    try:
        fit(two_kinds, FastPath(), target, rows(4), precision="bf16-mixed")
    finally:
        gc.enable()
    assert alive[2:] == [[False], [False, True]]


def test_a_merged_row_gives_the_figures_of_its_slowest_region_and_no_others(target, given):
    given.update({"head": 60, "step": 80, "steps left": 400})
    fastpath = fit(Two, FastPath(), target, rows(10)).fastpath
    (row,) = fastpath.report().fallbacks
    assert row.paths == ("net", "head") and "save about 6 s" in row.reason
    assert str(fastpath.report()).count("hold training up") == 1


@pytest.mark.parametrize(
    ("recurs", "steps", "compiles_by"), [(True, 1000, None), (False, 1000, 55), (True, 10**5, 16), (False, 100, None)]
)
def test_a_compile_is_weighed_against_the_graphs_that_sizes_will_get(
    target, given, monkeypatch, recurs, steps, compiles_by
):
    monkeypatch.setattr(stopwatch, "tier_times", lambda *_: (CallTime(200, 200), 20))
    given.update({"eager": CallTime(200, 200), "steps left": steps})
    sizes = [3 + (step % 8 if recurs else step) for step in range(compiles_by or 55)]
    pairs = torch.utils.data.DataLoader([(torch.randn(size, 8), torch.randn(size, 8)) for size in sizes], None)
    fast = fit(one_layer, FastPath(), target, pairs)
    assert bool(given["jobs"]) == bool(compiles_by)
    assert ("would hold training up" in fast.skipped("the compiler")) != bool(compiles_by)
