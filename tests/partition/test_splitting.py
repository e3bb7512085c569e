"""A region is split, before anything is compiled, where that lets most of its work be replayed."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath.analysis import work
from lightning_fastpath.runtime import entry
from tests.cudagraphs.test_breaks import rows
from tests.runtime.test_stores import Layer, Net
from tests.training import Task, compare, prepare_target


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


@pytest.fixture
def prepared(monkeypatch):
    paths, prepare = [], entry.prepare
    monkeypatch.setattr(entry, "prepare", lambda *args: paths.append(args[1].path) or prepare(*args))
    return paths


def replayed(fast):
    return {each["path"] for each in fast.report["regions"] if each["graph_replays"] > 0.7 * each["fast_calls"]}


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = Layer()

    def forward(self, x):
        scores = self.scores(x)
        return scores[scores[:, 0].argsort().tolist()]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Net(), Matcher()

    def forward(self, x):
        return self.head(self.backbone(x))


@pytest.mark.parametrize("strict", [False, True])
def test_the_parts_around_a_matcher_are_replayed(target, prepared, strict):
    fast = compare(lambda: Task(Detector()), target, {"strict": strict}, data=rows(10))
    assert replayed(fast) == set(prepared) == {"net.backbone", "net.head.scores"}
    assert "keep changing" in fast.region()["reason"]


@pytest.mark.parametrize("cuda_graphs", ["auto", True])
def test_a_part_that_is_costly_to_copy_is_compiled_and_gets_a_graph_only_on_demand(target, monkeypatch, cuda_graphs):
    monkeypatch.setattr(work, "_ELEMENTS_PER_LAUNCH", 1)
    options = {"backend": "aot_eager", "cuda_graphs": cuda_graphs}
    fast = compare(lambda: Task(Detector()), target, options, data=rows(10))
    parts = [each for each in fast.report["regions"] if each["path"] != "net"]
    assert len(parts) == 2 and all(each["fast_calls"] and each["compiled_blocks"] for each in parts)
    assert len(replayed(fast)) == 2 * (cuda_graphs is True)
    assert cuda_graphs is True or "copying its inputs" in fast.skipped("cuda_graphs")


def test_without_graphs_a_read_splits_nothing(target):
    fast = compare(lambda: Task(Detector()), target, {"cuda_graphs": False}, data=rows(6))
    assert len(fast.report["regions"]) == 1 and fast.region()["fast_calls"] == 4


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Net(), Net()

    def forward(self, x, tokens):
        return self.decoder(tokens + self.encoder(x).mean(0))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Translator()

    def forward(self, *args):
        return self.model(*args)


def test_a_size_that_comes_twice_by_chance_is_not_taken_for_fixed(target):
    class Translating(Task):
        def loss(self, x, y):
            source = x[:1].repeat([2, 3, 4, 5, 5, 6, 7, 8][self.global_step], 1)
            return self.net(source, y[:1].repeat(2 + self.global_step, 1)).square().mean()

    fast = compare(lambda: Translating(Wrapper()), target, data=rows(8))
    assert len(fast.report["regions"]) == 1 and fast.region()["fast_calls"]


def test_a_fixed_encoder_beside_a_decoder_whose_lengths_never_recur(target, prepared):
    class Translating(Task):
        def loss(self, x, y):
            return self.net(x, y[:1].repeat(2 + self.global_step, 1)).square().mean()

    fast = compare(lambda: Translating(Wrapper()), target, data=rows(16))
    assert replayed(fast) == {"net.model.encoder"} and set(prepared) == {"net.model.encoder", "net.model.decoder"}
    assert "Padding dimension 0 of input 0 to a multiple of" in fast.skipped("cuda_graphs")


class Dropping(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layers, self.draw = nn.ModuleList(nn.Sequential(Layer(), Layer(), Layer()) for _ in range(8)), draw

    def forward(self, x):
        for layer in self.layers:
            x = x if self.draw() < 0.3 else layer(x)
        return x


@pytest.mark.parametrize(("draw", "warns"), [(lambda: torch.rand(()), 0), (random.random, 1)], ids=["torch", "Python"])
def test_layer_drop_leaves_a_graph_for_each_layer(target, draw, warns):
    fast = compare(lambda: Task(Dropping(draw)), target, None, 1e-4, warns, data=rows(24))
    assert replayed(fast) == {f"net.layers.{index}" for index in range(8)}


def test_a_part_with_few_operators_in_each_call_stays_in_eager(target):
    class Finishing(Detector):
        def __init__(self):
            super().__init__()
            self.backbone, self.small = nn.Sequential(*(Layer() for _ in range(30))), Layer()

        def forward(self, x):
            return self.small(self.small(self.small(super().forward(x)))) / 100

    fast = compare(lambda: Task(Finishing()), target, None, 1e-3, data=rows(10))
    assert replayed(fast) == {"net.backbone"}


def test_values_that_start_to_change_late_split_the_region_then(target):
    def finish(net, x):
        return x * float(net.gate * x.detach().mean() + 1)

    class Opening(Task):
        def __init__(self):
            super().__init__(Net(finish))
            self.net.register_buffer("gate", torch.zeros(()))

        def on_train_batch_start(self, batch, index):
            self.net.gate.fill_(index > 8)

    fast = compare(Opening, target, None, 1e-4, data=rows(24))
    assert fast.region()["status"] == "fallback" and replayed(fast) == {"net.layers.0", "net.layers.1"}


def test_splits_leave_few_single_layers_and_give_one_warning(target):
    class Counting(Layer):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return F.relu(super().forward(x))

    fast = compare(lambda: Task(nn.Sequential(*[Counting() for _ in range(12)])), target, warns=1, data=rows(10))
    assert sum(each["status"] == "active" for each in fast.report["regions"]) <= 8
