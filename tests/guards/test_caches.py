"""A graph that reads a tensor from a ``functools`` cache holds only while the cache keeps it."""

import functools

import pytest
import torch

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import graphs
from lightning_fastpath.guards.caches import CachedResult
from tests.runtime.test_stores import Net
from tests.training import Task, compare, fit, prepare_target

BOUNDS = pytest.mark.parametrize("maxsize", [None, 8])


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


def rows(sizes):
    generator = torch.Generator().manual_seed(1)
    pairs = [[torch.randn(size, 8, generator=generator) for _ in "xy"] for size in sizes]
    return torch.utils.data.DataLoader(pairs, batch_size=None)


def positioned(maxsize, cleared_at=()):
    def make():
        @functools.lru_cache(maxsize)
        def positions(count, device):
            return torch.arange(count, device=device)[:, None] / count, torch.tensor(task.scale, device=device)

        def finish(net, x):
            shift, scale = positions(len(x), x.device)
            return (x + shift) * scale

        class Clearing(Task):
            scale = 1.0

            def on_train_batch_start(self, batch, index):
                if index in cleared_at:
                    self.scale *= 0.9
                    positions.cache_clear()
                    positions(len(batch[0]), batch[0].device)

        task = Clearing(Net(finish))
        return task

    return make


@BOUNDS
@pytest.mark.parametrize("sizes", [(6,), (6, 5)])
def test_each_size_is_replayed_whether_or_not_its_first_call_fills_the_cache(target, maxsize, sizes):
    fast = compare(positioned(maxsize), target, data=rows(sizes * 8))
    assert fast.region()["graph_replays"] == fast.region()["fast_calls"] >= 6 * len(sizes)


@BOUNDS
def test_sizes_that_recur_are_replayed_by_a_dynamic_entry(target, maxsize):
    fast = compare(positioned(maxsize), target, data=rows((2, 3, 4, 5, 6, 7, 8) * 6))
    assert fast.region()["graph_replays"] >= 14


@BOUNDS
def test_a_cache_that_is_cleared_and_filled_again_is_noticed(target, monkeypatch, maxsize):
    make, data = positioned(maxsize, cleared_at=[12]), rows([6] * 16)
    fast = compare(make, target, data=data)
    assert fast.region()["graph_replays"] == fast.region()["fast_calls"] == 13
    monkeypatch.setattr(CachedResult, "is_kept", lambda result: True)
    assert fit(make, FastPath(backend="eager"), target, data).model.losses[12] != fast.model.losses[12]


def test_so_is_one_that_the_first_call_of_a_second_size_has_filled(target):
    fast = compare(positioned(8, cleared_at=[13]), target, data=rows((6, 5) * 8))
    assert fast.region()["graph_replays"] >= 10


@pytest.mark.parametrize("maxsize", [None, 1])
@pytest.mark.parametrize("key", ["input", "derived"])
def test_a_cache_whose_key_is_a_new_tensor_in_each_call_costs_nothing(target, maxsize, key):
    def make():
        signs = functools.lru_cache(maxsize)(lambda x: x.detach().sign())

        class Signed(Net):
            def forward(self, x):
                return super().forward(x) * signs(x if key == "input" else x.detach() + 1)

        return Task(Signed())

    fast = compare(make, target, data=rows([6] * 12))
    assert fast.region()["graph_replays"] == 10


def test_sizes_that_evict_each_other_run_without_stale_graphs(target):
    fast = compare(positioned(1), target, data=rows((6, 5) * 20))
    assert fast.region()["fast_calls"] >= 20


def test_a_cache_that_is_cleared_in_each_step_costs_few_captures(target, monkeypatch):
    captures, record = [], graphs.CUDAGraphs._record
    monkeypatch.setattr(graphs.CUDAGraphs, "_record", lambda *args: captures.append(1) or record(*args))
    fast = compare(positioned(8, cleared_at=range(60)), target, data=rows([6] * 60))
    assert fast.region()["fast_calls"] >= 50 and len(captures) <= 20
