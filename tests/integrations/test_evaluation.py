"""Validation, test and prediction from graphs."""

import math
import weakref
from concurrent.futures import wait

import lightning as L
import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import pools
from lightning_fastpath.integrations.lightning import evaluation
from lightning_fastpath.kernels.convert import Converter
from lightning_fastpath.kernels.recast import Mirror
from lightning_fastpath.runtime import payback, policy, stopwatch
from lightning_fastpath.workers import pool
from tests import simulated_graphs
from tests.runtime.test_background import cold, submitted
from tests.training import QUIET, ConvNet, Task, batches, compare, fit, prepare_target

__all__ = ["cold", "submitted"]


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    monkeypatch.setattr(policy, "EVALUATION_BATCHES", 10)
    monkeypatch.setattr(policy, "CALL_MS", -math.inf)  # so that no clock decides
    return prepare_target(request.param, monkeypatch)


class Normed(ConvNet):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(2), nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.norm(super().forward(x)))


class Evaluated(Task):
    def __init__(self, net=None):
        super().__init__(net or Normed())
        self.mean, self.modes = MeanMetric(), set()

    def validation_step(self, batch, batch_idx):
        self.modes.add(torch.is_inference_mode_enabled())
        self.losses.append(loss := self.loss(*batch))
        self.mean(loss)
        self.log("mean", self.mean)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def val_dataloader(self):
        return batches((4,) * 11 + (3,))


def rows(plugin):
    return [(row.phase, row.path, row.graph_replays) for row in plugin.report().evaluation]


def trainer(target, *plugins, **arguments):
    return L.Trainer(accelerator=target.accelerator, devices=1, plugins=list(plugins), **QUIET, **arguments)


def test_validation_replays_with_each_epochs_weights_and_leaves_training_its_graphs(target, monkeypatch):
    captures, pool_for_capture = {True: 0, False: 0}, pools.GraphMemory.pool_for_capture

    def counting(memory, may_stack):
        captures[task[-1].training] += 1
        return pool_for_capture(memory, may_stack)

    monkeypatch.setattr(pools.GraphMemory, "pool_for_capture", counting)
    task, held = [], []

    class Looking(Evaluated):
        def val_dataloader(self):
            return batches((4,) * 11)

        def on_fit_start(self):
            task.append(self)

        def on_train_batch_end(self, *_):
            for plugin in (each for each in self.trainer.callbacks if isinstance(each, FastPath)):
                held.extend(each._context.memory._pools() for each in plugin._fit.session._evaluations.values())

    fast = compare(Looking, target, {"strict": True}, 1e-4, max_epochs=3)
    assert fast.region()["graph_replays"] == 22 and rows(fast.fastpath) == [("validate", "net", 9 + 11 + 11)]
    assert captures == {True: 1, False: 3} and len(held) == 16 and not any(held)
    assert "validate in net: 31 of 31 calls from CUDA graphs" in str(fast.fastpath.report())


@pytest.mark.parametrize("phase", ["validate", "test", "predict"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_each_phase_gives_eagers_bits_with_no_fit_before(target, phase, precision):
    def run(*plugins):
        torch.manual_seed(0)
        made, task = trainer(target, *plugins, precision=precision), Evaluated()
        result = getattr(made, phase)(task, task.val_dataloader())
        assert getattr(made, f"{phase}_loop").inference_mode and f"{phase}_step" not in vars(made.strategy)
        return result, task.losses

    torch.testing.assert_close(run(plugin := FastPath()), run(), rtol=0, atol=0)
    (row,) = plugin.report().evaluation
    assert (row.phase, row.graph_replays, row.verified) == (phase, 9, True)
    assert str(plugin.report()) == f"FastPath\n  {phase} in net: 9 of 9 calls from CUDA graphs"


def test_a_test_after_a_fit_adds_to_its_report(target):
    fast = fit(Evaluated, FastPath(backend="eager"), target)
    fast.trainer.test(fast.model, batches((2,) * 10))
    assert fast.region()["graph_replays"] == 6 and rows(fast.fastpath) == [("validate", "net", 9), ("test", "net", 8)]


def test_a_wrong_replay_is_caught_and_costs_only_the_graph(target, monkeypatch):
    def slightly_off(graph):
        bias = task.net.head.bias.data
        kept = bias.clone()
        bias.add_(1e-3), replay(graph), bias.copy_(kept)

    kind = torch.cuda.CUDAGraph if target.accelerator == "cuda" else simulated_graphs.Graph
    task, replay = Evaluated(), kind.replay
    monkeypatch.setattr(kind, "replay", slightly_off)
    fast = trainer(target, plugin := FastPath()).predict(task, task.val_dataloader())
    torch.testing.assert_close(fast, trainer(target).predict(task, task.val_dataloader()), rtol=0, atol=0)
    assert rows(plugin) == [("predict", "net", 0)] and "differs from eager's" in plugin.report().evaluation[0].reason


def test_an_obstacle_in_evaluation_neither_warns_nor_raises(target):
    class Counting(ConvNet):
        seen = 0

        def forward(self, x):
            if not self.training:
                self.seen += 1
            return super().forward(x)

    fast = compare(lambda: Evaluated(Counting()), target, {"strict": True}, 1e-4, num_sanity_val_steps=0)
    assert fast.model.net.seen == 12 and "it changes net.seen" in fast.report["evaluation"][0]["reason"]


def test_a_short_validation_waits_until_there_have_been_enough_batches(target, monkeypatch):
    monkeypatch.setattr(policy, "EVALUATION_BATCHES", 30)
    (row,) = fit(Evaluated, FastPath(backend="eager"), target, max_epochs=2).report["evaluation"]
    assert "24 batches so far, and 12 in a pass, are too few" in row["reason"]
    assert rows(fit(Evaluated, FastPath(backend="eager"), target, max_epochs=3).fastpath) == [("validate", "net", 9)]


def test_without_room_validation_stays_in_eager(target, monkeypatch):
    monkeypatch.setattr(pools.GraphMemory, "make_room", lambda memory: False)
    (row,) = fit(Evaluated, FastPath(backend="eager"), target).report["evaluation"]
    assert "no room" in row["reason"] and not row["fast_calls"]


def test_a_region_whose_sizes_never_recur_is_dropped(target, monkeypatch):
    monkeypatch.setattr(policy, "STEPS_TO_RECUR", 16)
    trainer(target, plugin := FastPath()).predict(Evaluated(), batches(range(2, 24)))
    assert "few of its calls fit a graph" in str(plugin.report())


@pytest.mark.parametrize(("graph_ms", "replays"), [(0.7, 18), (0.9, 0)])
def test_a_graph_has_to_be_faster(target, monkeypatch, graph_ms, replays):
    monkeypatch.setattr(policy, "CALL_MS", 0.2)
    monkeypatch.setattr(stopwatch, "eager_call", lambda *_: payback.CallTime(1, 1))
    monkeypatch.setattr(stopwatch, "tier_times", lambda *_: (payback.UNKNOWN, graph_ms))
    trainer(target, plugin := FastPath()).predict(Evaluated(), batches((4,) * 20))
    assert ("where eager takes 1.00 ms" in str(plugin.report())) == (replays < 18)
    assert [row.graph_replays for row in plugin.report().evaluation] == [replays]


def test_a_tensor_from_inference_mode_keeps_the_loop_in_that_mode(target):
    task = Evaluated()
    with torch.inference_mode():
        task.mean.reset()
    trainer(target, plugin := FastPath()).test(task, task.val_dataloader())
    assert task.modes == {True} and "inference mode" in plugin.report().evaluation[0].reason


def test_without_graphs_evaluation_is_left_alone():
    task = Evaluated()
    L.Trainer(accelerator="cpu", plugins=[plugin := FastPath()], **QUIET).test(task, batches((4,) * 120))
    assert task.modes == {True} and not plugin.report().evaluation


def test_weights_are_cast_together_and_anew_in_each_pass(target, monkeypatch):
    converted, convert = [], Converter.__call__
    monkeypatch.setattr(Converter, "__call__", lambda self: converted.append(results := convert(self)) or results)
    plugin, task = FastPath(), Evaluated()
    fast, eager = (trainer(target, *plugins, precision="bf16-mixed") for plugins in ([plugin], []))
    for _ in range(2):
        found, expected = (each.predict(task, task.val_dataloader()) for each in (fast, eager))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        task.net.head.weight.data.mul_(2)
    assert rows(plugin) == [("predict", "net", 9)] and max(map(len, converted)) == 8


@pytest.fixture
def long(monkeypatch):
    monkeypatch.setattr(policy, "BATCHES_TO_COMPILE", 20)


def frozen():
    torch.manual_seed(0)
    return Evaluated().requires_grad_(False)


def predictions(target, data, *plugins, **arguments):
    return trainer(target, *plugins, precision="bf16-mixed", **arguments).predict(frozen(), data)


def test_a_long_pass_is_compiled_and_a_short_one_keeps_eagers_bits(target, long):
    plugin = FastPath(wait_for_compiler=True)
    for count, blocks, tolerance in [(20, 2, 2e-2), (19, 0, 0)]:
        data = batches((4,) * count)
        found, expected = predictions(target, data, plugin), predictions(target, data)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        (row,) = plugin.report().evaluation
        assert (row.compiled_blocks, row.graph_replays, row.verified) == (blocks, count - 2, True)
        assert ("from CUDA graphs, compiled blocks: 2" in str(plugin.report())) == bool(blocks)


@pytest.mark.workers
@pytest.mark.parametrize(("cost", "blocks"), [(-1e3, 2), (1e3, 0)])
def test_workers_compile_for_a_long_pass_that_repays_it(target, long, cold, submitted, monkeypatch, cost, blocks):
    class Waits(L.Callback):
        def on_predict_batch_end(self, *_):
            wait(submitted)

    data = batches((4,) * 24)
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    monkeypatch.setattr(payback, "COMPILERS_START_SECONDS", cost)
    monkeypatch.setattr(payback.Payback, "why_not_prepare", lambda *_: None)
    times = iter([0.5, 1.0])  # the second tier's, and the first's
    monkeypatch.setattr(stopwatch, "prepared_ms", lambda *_: next(times))
    found = predictions(target, data, plugin := FastPath(), callbacks=[Waits()])
    torch.testing.assert_close(found, predictions(target, data), rtol=2e-2, atol=2e-2)
    (row,) = plugin.report().evaluation
    assert (bool(submitted), row.compiled_blocks, row.graph_replays) == (blocks > 0, blocks, 22)


@pytest.mark.parametrize(
    ("options", "workers", "length"),
    [({}, 0, 20), ({"backend": "eager", "wait_for_compiler": True}, 1, 20), ({"verify": False}, 1, 20), ({}, 1, None)],
)
def test_no_pass_waits_for_a_compiler_unasked_or_guesses_its_length(
    target, long, monkeypatch, options, workers, length
):
    monkeypatch.setattr(pool, "capacity", lambda *_: workers)
    monkeypatch.setattr(evaluation, "LongEvaluation", None)
    data = batches((4,) * 20)
    found = predictions(target, data if length else iter(list(data)), plugin := FastPath(**options))
    torch.testing.assert_close(found, predictions(target, data), rtol=0, atol=0)
    assert rows(plugin) == [("predict", "net", 18)]


@pytest.mark.parametrize(("direct_ms", "is_kept"), [(0.7, True), (0.9, False)])
def test_compiled_code_for_sizes_that_never_recur_has_to_be_faster(target, long, monkeypatch, direct_ms, is_kept):
    monkeypatch.setattr(policy, "CALL_MS", 0.2)
    monkeypatch.setattr(policy, "STEPS_TO_RECUR", 16)
    monkeypatch.setattr(stopwatch, "eager_call", lambda *_: payback.CallTime(1, 1))
    monkeypatch.setattr(stopwatch, "tier_times", lambda *_: (payback.CallTime(direct_ms, direct_ms), 0.1))
    plugin = FastPath(backend="aot_eager", wait_for_compiler=True)
    found, expected = (predictions(target, batches(range(2, 24)), *plugins) for plugins in ([plugin], []))
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
    assert [row.status == "active" for row in plugin.report().evaluation] == [is_kept]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_long_pass_follows_writes_to_weights_and_draws_eagers_masks(target, long, is_frozen):
    class Adapting(Evaluated):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            self.net.drop.train()
            if batch_idx % 4 == 3:
                self.net.head.weight.data.mul_(-1.5)
            return self.net(batch[0])

    def run(*plugins):
        torch.manual_seed(0)
        task, loaders = Adapting().requires_grad_(not is_frozen), [batches((4,) * 12), batches((3,) * 12)]
        return trainer(target, *plugins, precision="bf16-mixed").predict(task, loaders)

    plugin = FastPath(backend="aot_eager", wait_for_compiler=True)
    torch.testing.assert_close(run(plugin), run(), rtol=2e-2, atol=2e-2)
    (row,) = plugin.report().evaluation
    assert row.compiled_blocks and row.graph_replays >= 16


@pytest.mark.workers
def test_a_long_pass_that_raises_ends_its_workers_and_keeps_no_copy_of_a_weight(target, long, cold, monkeypatch):
    class Fails(L.Callback):
        def on_predict_batch_end(self, *_):
            if processes:
                raise KeyError("the user's own")

    def start(workers):
        original(workers)
        processes.extend(workers._processes)

    processes, original, mirrors, mirror = [], pool.Workers._start, [], Mirror.of
    monkeypatch.setattr(pool.Workers, "_start", start)
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    monkeypatch.setattr(Mirror, "of", lambda weight, cast: mirrors.append(weakref.ref(cast)) or mirror(weight, cast))
    plugin = FastPath(backend="inductor")
    with pytest.raises(KeyError, match="own"):
        predictions(target, batches((4,) * 20), plugin, callbacks=[Fails()])
    assert all(each.wait(5) is not None for each in processes) and plugin.report().evaluation[0].graph_replays
    assert mirrors and not any(each() is not None for each in mirrors)
