"""Code for any size is compiled whole, and gets a graph for each size that keeps coming back."""

import functools
import logging
import random
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.api import accelerate, report
from lightning_fastpath.cudagraphs import capture, graphs
from lightning_fastpath.partition import blocks
from lightning_fastpath.runtime import policy
from tests.training import Task, compare, prepare_target

LENGTHS = random.Random(0).sample(range(4, 40), 8)
OPTIONS = {"backend": "aot_eager"}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


@pytest.fixture
def captures(target, monkeypatch):
    made, record = [], graphs.CUDAGraphs._record
    monkeypatch.setattr(graphs.CUDAGraphs, "_record", lambda *args: made.append(args[2][0].shape[1]) or record(*args))
    return made


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(8, 16), nn.Linear(16, 8), 1.0

    def forward(self, x):
        return x + self.scale * self.down(F.dropout(self.up(x).relu(), 0.2))


class Stack(nn.Module):
    def __init__(self, finish=lambda net, x: x):
        super().__init__()
        self.layers, self.finish = nn.ModuleList([Layer(), Layer()]), finish
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = layer(x)
        return self.finish(self, x)


class Predict(Task):
    """The region reads a slice, and both its input and its output have a gradient."""

    def __init__(self, net=None):
        super().__init__(net or Stack())
        self.offset = nn.Parameter(torch.zeros(8))

    def loss(self, x):
        return F.mse_loss(self.net((x + self.offset)[:, 1:]), x[:, :-1])


def sequences(lengths):
    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.DataLoader([[torch.randn(2, n + 1, 8, generator=generator)] for n in lengths], None)


@pytest.mark.parametrize("accumulated", [1, 3])
def test_sizes_that_come_back_are_replayed(target, captures, accumulated):
    lengths = LENGTHS * 4 + random.Random(1).choices(LENGTHS, k=20)
    fast = compare(Predict, target, OPTIONS, 1e-4, data=sequences(lengths), accumulate_grad_batches=accumulated)
    fast.assert_fast(target)
    region = fast.region()
    assert region["cuda_graph"] and region["compiled_blocks"] == 1 and region["graph_replays"] >= 28
    assert sorted(captures[3:]) == sorted(LENGTHS)  # after those of the three trials
    assert not fast.skipped("some calls")


def test_sizes_that_seldom_come_back_get_no_graph(target, captures):
    lengths = [n if n % 3 else 5 + n % 9 for n in range(14, 50)]
    fast = compare(Predict, target, OPTIONS, 1e-4, data=sequences(lengths))
    assert fast.region()["fast_calls"] > 25 and not fast.region()["cuda_graph"] and len(captures) == 3
    assert "seldom come back" in fast.skipped("cuda_graphs")


def test_a_changed_attribute_is_not_replayed_over(target):
    class Rescaled(Predict):
        def on_train_batch_start(self, batch, index):
            self.net.layers[1].scale = 0.5 if 34 <= index < 40 else 1.0

    fast = compare(Rescaled, target, OPTIONS, 1e-4, data=sequences(LENGTHS * 7))
    assert fast.region()["graph_replays"] > 12


def test_sizes_on_different_paths_each_replay_their_own(target, captures):
    def make():
        return Predict(Stack(lambda net, x: x.tanh() if x.shape[1] > 20 else x))

    compare(make, target, OPTIONS, 1e-4, data=sequences(LENGTHS * 5)).assert_fast(target)
    assert set(captures[-len(LENGTHS) :]) == set(LENGTHS) and min(LENGTHS) < 20 < max(LENGTHS)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("swapped_from", [20, 100])
def test_weights_that_only_an_unused_output_reads_get_no_gradient_on_each_path(target, captures, swapped_from, verify):
    def heads(net, x):
        main, spare = (net.second, net.first) if x.shape[1] >= swapped_from else (net.first, net.second)
        return main(x), spare(x[:, 0])

    class Pooled(Predict):  # as with BERT's pooler; weight decay would show a zero gradient
        def __init__(self):
            super().__init__(Stack(heads))
            self.net.first, self.net.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def loss(self, x):
            return F.mse_loss(self.net(x[:, 1:])[0], x[:, :-1])

    fast = compare(Pooled, target, {**OPTIONS, "verify": verify}, 1e-4, data=sequences(LENGTHS * 5))
    fast.assert_fast(target)
    assert set(captures[-len(LENGTHS) :]) == set(LENGTHS)


def test_two_pending_calls_do_not_share_memory(target):
    class Twice(Predict):
        def loss(self, x):
            return super().loss(x) + super().loss(x.flip(1)) + super().loss(x[:, 1:])

    fast = compare(Twice, target, OPTIONS, 1e-4, data=sequences(LENGTHS * 4))
    assert fast.region()["graph_replays"] > 30


def test_no_size_keeps_gradients_of_its_own(target):
    class Alternating(Predict):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.handed_out, self.kept = False, [], []

        def training_step(self, batch, batch_idx):
            for loss in [self.loss(*batch), self.loss(batch[0][:, 1:])]:
                self.manual_backward(loss)
                self.handed_out.append(weakref.ref(self.net.layers[0].up.weight.grad))
                self.optimizers().zero_grad()
            self.kept.append(len({id(each()) for each in self.handed_out if each() is not None}))

    fast = compare(Alternating, target, OPTIONS, data=sequences(LENGTHS * 4))
    assert fast.region()["graph_replays"] > 20 and max(fast.model.kept) == 1


@pytest.mark.parametrize("from_length", [0, 45])
@pytest.mark.parametrize("kind", ["warning", "log line"])
def test_a_notice_is_issued_and_costs_no_graph(target, monkeypatch, caplog, kind, from_length):
    once = functools.cache(lambda logger, message: logger.warning(message))  # as transformers adds it to all loggers
    monkeypatch.setattr(logging.Logger, "warning_once", once, raising=False)
    logger = logging.getLogger("model")

    def finish(net, x):
        if x.shape[1] >= from_length:
            logger.warning_once("long input") if kind == "log line" else warnings.warn("long input", stacklevel=1)
        return x

    net = accelerate(Stack(finish).to(target.accelerator), **OPTIONS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in [*LENGTHS * 2, 50, *LENGTHS * 2, 51, *LENGTHS]:
            net(torch.ones(2, length, 8, device=target.accelerator)).sum().backward()
    assert "long input" in (caplog.messages if kind == "log line" else [str(each.message) for each in caught])
    (region,) = report(net).regions
    assert region.compiled_blocks == 1 and region.graph_replays > len(LENGTHS)


def breaks(net, x):
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize("from_length", [0, 30])
def test_a_region_that_cannot_be_traced_in_one_piece_goes_by_blocks(target, from_length):
    def make():
        return Predict(Stack(lambda net, x: breaks(net, x) if x.shape[1] >= from_length else x))

    fast = compare(make, target, OPTIONS, 1e-4, data=sequences([*range(4, 16), *range(30, 36)]))
    assert fast.region()["status"] == "active" and fast.region()["compiled_blocks"] == 2
    assert fast.skipped("compiling it whole") and "seldom come back" in fast.skipped("cuda_graphs")


def test_a_deep_region_goes_by_blocks(target, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_FULLGRAPH_LAYERS", 3)
    fast = compare(Predict, target, OPTIONS, 1e-4, data=sequences(LENGTHS))
    assert fast.region()["compiled_blocks"] == 2 and not fast.skipped("compiling it whole")


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_sizes_that_come_back_are_replayed_by_blocks_or_with_no_compiler(target, monkeypatch, backend):
    monkeypatch.setattr(blocks, "MAX_FULLGRAPH_LAYERS", 3)

    def make():
        return Predict(Stack(lambda net, x: x.tanh() if x.shape[1] > 20 else x))

    region = compare(make, target, {"backend": backend}, 1e-4, data=sequences(LENGTHS * 6)).region()
    assert region["graph_replays"] >= 3 * len(LENGTHS) and region["compiled_blocks"] == (backend != "eager") * 2


def test_state_that_only_some_sizes_read_is_guarded(target):
    class Rescaled(Predict):
        def __init__(self):
            super().__init__(Stack(lambda net, x: net.long(x) if x.shape[1] > 30 else x))
            self.setting = setting = [1.0]
            self.net.long = lambda x: x * setting[0]

        def on_train_batch_start(self, batch, index):
            self.setting[0] = 1.0 if index < 41 else 0.25

    assert compare(Rescaled, target, data=sequences(LENGTHS * 7), tolerance=1e-4).region()["graph_replays"] > 20


def test_a_full_device_gets_no_graphs_and_is_told_why(target, monkeypatch):
    monkeypatch.setattr(capture, "usable_bytes", lambda device: -1)
    fast = compare(Predict, target, OPTIONS, 1e-4, data=sequences(LENGTHS * 4))
    assert fast.region()["graph_replays"] == 0 and "no room" in fast.skipped("cuda_graphs")


def test_more_sizes_than_are_kept_cost_a_bounded_number_of_captures(target, captures, monkeypatch):
    monkeypatch.setattr(policy, "MAX_SHAPES", 8)
    lengths = [length + shift for shift in (0, 40, 80) for length in LENGTHS * 4]
    compare(Predict, target, OPTIONS, 1e-4, data=sequences(lengths)).assert_fast(target)
    assert len(captures) <= 3 + 8 + 1


@pytest.mark.gpu
def test_the_graphs_of_all_sizes_share_their_memory():
    class Wide(Predict):
        def __init__(self):
            super().__init__(nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 8)))

        def on_train_batch_end(self, *_):
            self.reserved = torch.cuda.memory_reserved()

    def reserved(sizes):
        data = sequences([2000 + 7 * n for n in range(sizes)] * (72 // sizes))
        fast = compare(Wide, prepare_target("cuda", None), OPTIONS, 1e-3, data=data)
        assert fast.region()["graph_replays"] > sizes
        return fast.model.reserved

    assert reserved(24) < 1.5 * reserved(8)
