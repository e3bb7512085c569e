"""Graphs train at once, and compiled code that workers have made takes their place."""

import gc
import os
import shutil
import signal
import time
import weakref
from concurrent.futures import Future, wait

import lightning as L
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath
from lightning_fastpath.compile import blocks
from lightning_fastpath.core import earlier_runs, pauses
from lightning_fastpath.integrations.lightning.progress import Progress
from lightning_fastpath.runtime import background, policy
from lightning_fastpath.workers import jobs, pool
from tests.cudagraphs.test_breaks import rows
from tests.training import Task, compare, fit, prepare_target

pytestmark = pytest.mark.workers
INDUCTOR = {"backend": "inductor"}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    return prepare_target(request.param, monkeypatch)


@pytest.fixture
def cold():
    """Graphs get new keys. The kernels' own caches stay, which saves most of the time."""
    counters.clear()
    with torch.compiler.config.patch(cache_key_tag=f"{os.getpid()}.{time.time()}"):
        yield


@pytest.fixture
def submitted(monkeypatch):
    futures, submit = [], pool.Workers.submit
    monkeypatch.setattr(pool.Workers, "submit", lambda *args: futures.append(submit(*args)) or futures[-1])
    return futures


class Watch(L.Callback):
    """Notes each step's tier. From step ``until`` on, it waits for the workers."""

    def __init__(self, submitted, until=8):
        self.submitted, self.until, self.blocks, self.bar = submitted, until, [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        for plugin in (each for each in trainer.callbacks if isinstance(each, FastPath)):
            self.blocks.append(sum(region.compiled_blocks for region in plugin.report().regions))
            self.bar.append(trainer.progress_bar_metrics.get("fastpath"))
        if index >= self.until:
            wait(self.submitted)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 8)

    def forward(self, x):
        hidden = self.norm(self.up(x))
        return x + checkpoint(lambda h: self.down(nn.functional.dropout(h.tanh(), 0.2)), hidden, use_reentrant=False)


def two_kinds():
    return Task(nn.Sequential(Layer(16), Layer(16), Layer(24), Layer(24)))


def one_layer():
    return Task(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))


def test_graphs_train_while_workers_compile_and_the_next_run_needs_none(target, cold, submitted, monkeypatch):
    monkeypatch.setattr(policy, "TRACING_SECONDS", 0)
    watch = Watch(submitted)
    fast = compare(
        two_kinds, target, INDUCTOR, 2e-4, data=rows(20), callbacks=lambda: [watch], enable_progress_bar=True
    )
    assert [each.result() for each in submitted] == [
        pool.Outcome.CACHED
    ] * 3  # the first layer's input needs no gradient
    assert counters["aot_autograd"]["autograd_cache_hit"] == 3 and not counters["inductor"]["fxgraph_cache_miss"]
    assert not any(watch.blocks[:9]) and watch.blocks[-1] == 4 and fast.region()["graph_replays"] == 18
    assert watch.bar[5:8] == [f"tier 1, 0/{jobs} blocks compiled" for jobs in (1, 2, 3)] and watch.bar[-1] is None
    assert not fast.skipped("the compiler")

    again = Watch(submitted)
    compare(two_kinds, target, INDUCTOR, 2e-4, data=rows(9), callbacks=lambda: [again])
    assert len(submitted) == 3 and not any(again.blocks[:3]) and again.blocks[-1] == 4  # too short to load it at once


def test_a_pass_that_traces_keeps_no_activation(target, cold, submitted, monkeypatch):
    class Noting(torch.autograd.graph.saved_tensors_hooks):
        def __init__(self):
            super().__init__(lambda tensor: saved.append(tensor.shape) or tensor.detach(), lambda tensor: tensor)

    def noting(*arguments):
        with Noting():
            passes.append(forward(*arguments))

    saved, passes, forward = [], [], background.BackgroundCompile._forward
    monkeypatch.setattr(background.BackgroundCompile, "_forward", noting)
    watch = Watch(submitted, until=0)
    compare(one_layer, target, INDUCTOR, 2e-4, data=rows(10), callbacks=lambda: [watch])
    assert len(passes) == 2 and watch.blocks[-1] == 1 and not saved


@pytest.mark.parametrize("change", [None, "sizes", "code", "damaged finding"])
def test_a_second_run_starts_compiled_unless_the_cache_is_stale(target, cold, submitted, monkeypatch, change):
    def blocks_by_step(make, data):
        watch = Watch(submitted, until=0)
        fast = compare(make, target, INDUCTOR, 2e-4, data=data, callbacks=lambda: [watch])
        assert watch.blocks[-1] == 1 and fast.region()["graph_replays"] >= 7 and not fast.warnings
        return watch.blocks

    monkeypatch.setattr(Progress, "batches_left", lambda self: 10**9)
    make, data = one_layer, rows(10)
    assert blocks_by_step(make, data)[2] == 0
    (finding,) = earlier_runs.folder().iterdir()
    match change:
        case "sizes":
            data = torch.utils.data.DataLoader([list(torch.rand(2, 5, 8)) for _ in range(10)], batch_size=None)
        case "code":  # as many operators, at the same sizes
            make = lambda: Task(nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()))  # noqa: E731
        case "damaged finding":
            finding.write_text("{")
    assert blocks_by_step(make, data)[2] == (change is None)
    assert (
        len(submitted) == (2 if change in ("sizes", "code") else 1) and not counters["inductor"]["fxgraph_cache_miss"]
    )
    assert blocks_by_step(make, data)[2] == 1


def test_tracing_over_several_steps_leaves_nothing_half_done(target, cold, monkeypatch):
    class Scaling(nn.ModuleList):
        def forward(self, x):
            self.scale *= 2
            for layer in self:
                x = layer(x)
            self.scale /= 2
            return x * self.scale

    def make():
        net = Scaling(two_kinds().net)
        net.scale = 1.0
        return Task(net)

    monkeypatch.setattr(policy, "TRACING_SECONDS", 0)
    monkeypatch.setattr(pool.Workers, "submit", lambda *args: Future())
    fast = compare(make, target, INDUCTOR, 2e-4, data=rows(10))
    assert fast.model.net.scale == 1 and fast.region()["graph_replays"] == 8
    assert "still being" in fast.skipped("the compiler")


def test_dynamic_shapes_are_compiled_by_workers_too(target, cold, submitted):
    class Shifted(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x) + shift

    class Shifting(Task):
        def loss(self, x, y):
            return (self.net(x, len(x) // 30) - y).square().mean()

    data = torch.utils.data.DataLoader([list(torch.rand(2, size, 8)) for size in range(9, 33)], batch_size=None)
    fast = compare(
        lambda: Shifting(Shifted(8, 8)), target, INDUCTOR, 2e-4, data=data, callbacks=lambda: [Watch(submitted)]
    )
    assert [each.result() for each in submitted] == [pool.Outcome.CACHED]
    assert fast.region()["compiled_blocks"] == 1 and not counters["inductor"]["fxgraph_cache_miss"]


def test_a_branch_that_is_new_after_the_swap_goes_to_a_worker_too(target, cold, submitted):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() if len(x) < 26 else nn.functional.max_pool1d(super().forward(x), 1)

    sizes = [*range(9, 24), *range(26, 38), 24, 25, 38, 9]
    data = torch.utils.data.DataLoader([list(torch.rand(2, size, 8)) for size in sizes], batch_size=None)
    watch = Watch(submitted, until=0)
    fast = compare(lambda: Task(Branching(8, 8)), target, INDUCTOR, 2e-4, data=data, callbacks=lambda: [watch])
    assert [each.result() for each in submitted] == [pool.Outcome.CACHED] * 2
    assert watch.blocks[14] == 1 and watch.blocks[15] == 0 and watch.blocks[-1] == 1
    assert not counters["inductor"]["fxgraph_cache_miss"] and not fast.skipped("the compiler")


@pytest.mark.parametrize(("most", "jobs"), [(200, 1), (5, 2)])
def test_a_long_region_with_dynamic_shapes_is_traced_by_blocks(target, cold, submitted, monkeypatch, most, jobs):
    monkeypatch.setattr(policy, "MAX_TRACED_OPERATORS", most)
    monkeypatch.setattr(pool.Workers, "submit", lambda workers, job: submitted.append(job) or Future())
    data = torch.utils.data.DataLoader([list(torch.rand(2, size, 8)) for size in range(9, 21)], batch_size=None)
    stack = lambda: nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(3)))  # noqa: E731
    compare(lambda: Task(stack()), target, INDUCTOR, 2e-4, data=data)
    assert len(submitted) == jobs


def test_a_worker_compiles_under_the_autocast_that_a_graph_break_leaves_on(target, cold, submitted):
    class Broken(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self.project(x)

        def project(self, x):
            hidden = super().forward(x)
            torch._dynamo.graph_break()
            return hidden

    arguments = {"data": rows(14), "callbacks": lambda: [Watch(submitted)], "precision": "bf16-mixed"}
    fast = compare(lambda: Task(Broken(8, 8)), target, INDUCTOR, 2e-2, **arguments)
    assert submitted and fast.region()["compiled_blocks"] == 1
    trainer, fast = weakref.ref(fast.trainer), None
    gc.collect()
    assert trainer() is None  # although Dynamo keeps what it has compiled after a break


@pytest.mark.parametrize(("start", "jobs_sent"), [(64, 1), (60, 0)], ids=["side by side", "overlapping"])
def test_weights_in_one_buffer_go_to_a_worker_unless_they_overlap(target, cold, submitted, start, jobs_sent):
    class Packed(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "first"):
                flat = torch.arange(128.0, device=x.device) / 500
                self.first, self.second = flat[:64].view(8, 8).detach(), flat[start : start + 64].view(8, 8).detach()
            return super().forward(x) @ self.first @ self.second

    arguments = {"data": rows(14), "callbacks": lambda: [Watch(submitted)]}
    fast = compare(lambda: Task(Packed(8, 8)), target, INDUCTOR, 2e-4, **arguments)
    assert [each.result() for each in submitted] == [pool.Outcome.CACHED] * jobs_sent
    assert fast.region()["compiled_blocks"] == 1 and counters["aot_autograd"]["autograd_cache_hit"] == jobs_sent


@pytest.mark.parametrize("how", [{"wait_for_compiler": True}, {"deterministic": True}])
def test_the_third_step_compiles_on_request(target, submitted, how, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    plugin, watch = FastPath(wait_for_compiler="wait_for_compiler" in how), Watch(submitted)
    fit(one_layer, plugin, target, rows(4), callbacks=lambda: [watch], deterministic="deterministic" in how)
    assert watch.blocks == [0, 0, 1, 1] and not submitted


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["crashed", "hung"])
def test_a_lost_worker_costs_only_its_compile(target, cold, submitted, monkeypatch, fate):
    ask = pool._ask
    monkeypatch.setattr(pool, "_JOB_SECONDS", 0.2)
    monkeypatch.setattr(pool, "_ask", lambda process, job: process.send_signal(fate) or ask(process, job))
    fast = compare(one_layer, target, INDUCTOR, 2e-4, data=rows(14), callbacks=lambda: [Watch(submitted)])
    assert fast.region()["graph_replays"] == 12 and "worker process ended" in fast.skipped("the compiler")


@pytest.mark.parametrize(("waits", "sizes"), [(False, [6] * 14), (True, [6] * 14), (True, range(9, 17))])
def test_a_damaged_cache_is_rebuilt_by_a_worker(target, cold, submitted, monkeypatch, tmp_path, waits, sizes):
    data = torch.utils.data.DataLoader([list(torch.rand(2, size, 8)) for size in sizes], batch_size=None)

    def run():
        torch._inductor.utils.clear_caches()  # as in a new process
        options = INDUCTOR | {"wait_for_compiler": waits}
        fast = compare(one_layer, target, options, 2e-4, data=data, callbacks=lambda: [Watch(submitted)])
        assert fast.region()["compiled_blocks"] == 1 and not fast.warnings

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(first := tmp_path / "first"))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    torch._inductor.utils.clear_caches()
    fit(one_layer, FastPath(wait_for_compiler=True), target, data)
    # A copy, since this process has the first one's libraries mapped.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(second := shutil.copytree(first, tmp_path / "second")))
    kernels = [path for path in second.rglob("*") if path.suffix in (".so", ".cubin", ".py")]
    for path in kernels:
        os.truncate(path, 100)
    run()
    run()
    assert len(kernels) > 3 and [each.result() for each in submitted] == [pool.Outcome.CACHED]


def test_code_for_other_kernels_of_ours_is_not_taken_from_the_cache(target, cold, submitted, monkeypatch):
    monkeypatch.setattr(pool.Workers, "submit", lambda workers, job: submitted.append(job.key) or Future())
    for digest in ("old", "old", "new"):
        monkeypatch.setattr(blocks, "source_digest", lambda subpackage, digest=digest: digest)
        fit(one_layer, FastPath(**INDUCTOR), target, rows(6))
    assert submitted[0] == submitted[1] != submitted[2]


def test_what_no_worker_can_take_is_compiled_by_the_trainer(target, cold, submitted, monkeypatch):
    monkeypatch.setattr(jobs._Graph, "of", lambda module: 1 / 0)
    fast = compare(one_layer, target, INDUCTOR, 2e-4, data=rows(10))
    assert not submitted and fast.region()["compiled_blocks"] == 1


@pytest.mark.parametrize("is_faster", [False, True])
def test_compiled_code_has_to_be_faster(target, submitted, monkeypatch, is_faster):
    def milliseconds(spec, sample, prepared):
        measure(spec, sample, prepared)
        return 1e6 if prepared.is_compiled == is_faster else 2e6

    measure = background._milliseconds
    monkeypatch.setattr(background, "_milliseconds", milliseconds)
    monkeypatch.setattr(Progress, "batches_left", lambda self: None)
    fast = compare(one_layer, target, {"backend": "auto"}, 2e-4, data=rows(18), callbacks=lambda: [Watch(submitted)])
    assert fast.region()["graph_replays"] == 16 and fast.region()["compiled_blocks"] == is_faster
    assert ("with compiled code" in fast.skipped("the compiler")) != is_faster


def test_the_first_tier_is_not_captured_again_beside_a_second_that_is_clearly_faster(target, submitted, monkeypatch):
    timed = []
    monkeypatch.setattr(background, "_milliseconds", lambda *args: timed.append(args[-1].is_compiled) or 1e-6)
    monkeypatch.setattr(Progress, "batches_left", lambda self: None)
    fast = fit(one_layer, FastPath(), target, rows(18), callbacks=lambda: [Watch(submitted)])
    assert timed == [True] and fast.region()["compiled_blocks"] == 1


def test_a_long_pause_is_announced_and_a_short_one_is_not(target, monkeypatch, capsys):
    fit(one_layer, FastPath(backend="eager"), target, rows(4))
    assert "FastPath: verifying" not in capsys.readouterr().out
    monkeypatch.setattr(pauses, "NOTABLE_SECONDS", 0)
    fit(one_layer, FastPath(backend="eager"), target, rows(4))
    assert {"FastPath: analysing net", "FastPath: verifying net"} < set(capsys.readouterr().out.splitlines())
