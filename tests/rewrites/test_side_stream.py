import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath
from lightning_fastpath.backends import inductor, weight_gradients
from lightning_fastpath.kernels import side_stream
from lightning_fastpath.rewrites import side_stream as rewrite
from lightning_fastpath.workers import pool
from tests.runtime.test_background import Watch, cold, submitted
from tests.training import Task, batches, compare, fit, prepare_target

__all__ = ["cold", "submitted"]

INDUCTOR = {"backend": "inductor", "wait_for_compiler": True}
GRAPHS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def calls(monkeypatch):
    """How often work was started, and how often on the side stream."""
    seen = Counter()

    def counting(name, real):
        return lambda *args: seen.update([name]) or real(*args)

    for name in ("_start", "_forked"):
        monkeypatch.setattr(side_stream, name, counting(name, getattr(side_stream, name)))
    monkeypatch.setattr(rewrite, "_DEVICES", ("cpu", "cuda"))
    return seen


def with_side_stream(module):
    def backend(graph, inputs):
        rewrite._mark(graph)
        return inductor.create({"fx_graph_cache": False})(graph, inputs)

    torch.compiler.reset()
    return torch.compile(module, backend=backend, fullgraph=True)


class Chain(nn.Module):
    """All its activations have one size, so Inductor is keen to put each in the memory of the last."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        kinds = [
            lambda: nn.Conv2d(8, 8, 3, padding=1, groups=choose.choice([1, 8])),
            lambda: nn.ConvTranspose2d(8, 8, 3, padding=1, bias=False),
            lambda: nn.Linear(8, 8),
        ]
        self.layers = nn.ModuleList(kinds[index % 3]() for index in choose.sample(range(7), 7))
        self.links = choose.choices(range(3), k=7)

    def forward(self, x):
        for layer, link in zip(self.layers, self.links, strict=True):
            y = layer(x.transpose(2, 3) if link == 1 else x)
            x = x + y.tanh() if link == 2 else F.gelu(y)
        return x


@pytest.mark.parametrize("seed", range(2))
def test_operands_outlive_the_work_that_is_pending(calls, seed):
    torch.manual_seed(seed)
    net, x = Chain(seed), torch.randn(2, 8, 8, 8)
    pair = (
        torch.autograd.grad(each(x).square().sum(), list(net.parameters())) for each in (with_side_stream(net), net)
    )
    torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)
    assert calls == {"_start": 7}


def test_a_gradient_that_the_graph_computes_with_stays_in_its_place(calls):
    first, twice, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)
    net = nn.Sequential(first, nn.Tanh(), twice, nn.Tanh(), twice)
    pair = (
        torch.autograd.grad(each(x).square().sum(), list(net.parameters())) for each in (with_side_stream(net), net)
    )
    torch.testing.assert_close(*pair)
    assert calls == {"_start": 1}


def test_only_a_few_wait_at_a_time(calls, monkeypatch):
    pending, start = [], side_stream._start
    most = []

    def noting(*args):
        pending.append(start(*args))
        most.append(sum("work" in vars(token) for token in pending))
        return pending[-1]

    monkeypatch.setattr(side_stream, "_start", noting)
    net = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(8, 8), nn.Tanh())))
    with_side_stream(net)(torch.randn(4, 8)).sum().backward()
    assert max(most) == weight_gradients._MOST_PENDING
    assert not any(map(vars, pending))


def small():
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 16), nn.Tanh(), nn.Linear(16, 2)
    return Task(nn.Sequential(*layers))


@pytest.mark.parametrize("name", GRAPHS)
def test_a_fit_has_eagers_results(calls, monkeypatch, name):
    target = prepare_target(name, monkeypatch)
    fast = compare(small, target, INDUCTOR, 2e-3)
    fast.assert_fast(target)
    assert fast.rewrites["side_stream"] == 3
    assert calls["_start"] >= 3
    assert (calls["_forked"] >= 3) == (name == "cuda")


@pytest.mark.parametrize("options", [{"side_stream": False}, {"cuda_graphs": False}, {"backend": "aot_eager"}])
def test_it_needs_a_graph_of_inductors_code(calls, monkeypatch, options):
    fast = fit(small, FastPath(**INDUCTOR | options), prepare_target("simulated", monkeypatch))
    assert fast.region()["fast_calls"] > 0
    assert "side_stream" not in fast.rewrites
    assert not calls


def test_verification_catches_an_operand_that_is_overwritten_too_early(calls, monkeypatch):
    def overwriting(work, like, start=side_stream._start):
        token = start(work, like)
        like.mul_(2)
        return token

    monkeypatch.setattr(side_stream, "_start", overwriting)
    fast = compare(small, prepare_target("simulated", monkeypatch), INDUCTOR, 2e-4, warns=1)
    assert calls["_start"]
    assert "side_stream" not in fast.rewrites


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(108, 64), nn.Linear(64, 2)
        self.inner = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        return self.last(checkpoint(self.inner, self.first(x.flatten(1)), use_reentrant=False) + 1)


@pytest.mark.gpu
def test_a_graph_can_be_cut_while_work_is_pending(calls, monkeypatch):
    """A checkpoint's random state is put back between two graphs."""
    target = prepare_target("cuda", monkeypatch)
    compare(lambda: Task(Recomputed()), target, INDUCTOR, 2e-3).assert_fast(target)
    assert calls["_forked"]


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(nn.Conv2d(3, 256, 1), *(nn.Conv2d(256, 256, 3, padding=1) for _ in range(3)))
        self.layers = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(256, 256), nn.Tanh())))

    def forward(self, x):
        return self.layers(self.convs(x).movedim(1, -1))[..., :2].mean((1, 2))


@pytest.mark.gpu
def test_long_kernels_give_the_bits_that_one_stream_gives(calls, monkeypatch):
    target, data = prepare_target("cuda", monkeypatch), batches((32,) * 40, side=64)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    two = fit(lambda: Task(Wide()), FastPath(**INDUCTOR), target, data, precision="bf16-mixed")
    forks = calls["_forked"]
    monkeypatch.setattr(side_stream, "_forked", lambda work, device: work)
    one = fit(lambda: Task(Wide()), FastPath(**INDUCTOR), target, data, precision="bf16-mixed")
    assert forks >= 9
    two.assert_fast(target)
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict(), rtol=0, atol=0)


@pytest.mark.workers
@pytest.mark.parametrize("name", GRAPHS)
def test_a_worker_compiles_it(calls, cold, submitted, monkeypatch, name):
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    target, arguments = prepare_target(name, monkeypatch), {"callbacks": lambda: [Watch(submitted, until=0)]}
    compare(small, target, {"backend": "inductor"}, 2e-3, data=batches((4,) * 10), **arguments).assert_fast(target)
    assert [each.result() for each in submitted] == [pool.Outcome.CACHED]
    assert calls["_start"] >= 3
