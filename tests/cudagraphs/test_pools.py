"""Graphs share a pool's memory, and the simulated ones show a fault in that as CUDA's would."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import entry, pools
from lightning_fastpath.cudagraphs.buffers import weak_ref_tensor
from tests import simulated_graphs
from tests.training import ConvNet, Task, batches, compare, fit, prepare_target
from tests.tune.test_ab_test import Two


def test_a_replay_poisons_what_was_freed_in_its_pool_and_nothing_else():
    pool, x = simulated_graphs.Pool(), torch.ones(2)
    with simulated_graphs.recording(None, pool) as first:
        temporary = x + 1
        kept, output, freed = temporary * 2, temporary * 3, weak_ref_tensor(temporary)
        del temporary
    output = weak_ref_tensor(output)
    with simulated_graphs.recording(None, pool) as second, simulated_graphs.recording(None, None) as elsewhere:
        x + 5
    first.graphs[0].replay()
    elsewhere.graphs[0].replay()
    assert freed.isnan().all() and (kept.tolist(), output.tolist()) == ([4, 4], [6, 6])
    second.graphs[0].replay()
    assert output.isnan().all() and kept.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(pools.Pool, "busy", False), (entry, "copy_in_order", lambda tensor, order: tensor.detach())],
    ids=["a pool is shared while a call waits for its backward pass", "outputs are not copied out"],
)
def test_a_planted_fault_in_sharing_shows(monkeypatch, owner, name, fault):
    class Reading(Two):
        def __init__(self):
            super().__init__()
            self.frozen = ConvNet().requires_grad_(False)

        def loss(self, x, y):
            return (self.frozen(x) - self.head(self.net(x))).square().mean()

    target = prepare_target("simulated", monkeypatch)
    compare(Reading, target, tolerance=1e-4).assert_fast(target, "head")
    monkeypatch.setattr(owner, name, fault)
    assert torch.stack(fit(Reading, FastPath(backend="eager"), target).model.losses).isnan().any()


class Dense(ConvNet):
    """Without convolutions or GroupNorm, whose kernels on a GPU have Python in their backward pass."""

    class Block(nn.Linear):
        def forward(self, x):
            return x + super().forward(x.tanh())

    def __init__(self):
        super().__init__(lambda: self.Block(8, 8))
        self.stem = nn.Linear(108, 8)

    def forward(self, x):
        return self.head(self.features(x.flatten(1)))


class Views(Task):
    """Six calls wait for backward passes. ``early`` says which of them get theirs before a seventh call."""

    def __init__(self, early=(), net=None):
        super().__init__(net or Dense())
        self.early = early

    def loss(self, x, y):
        losses = [Task.loss(self, x.roll(view, 2) + view / 6, y) / 6 for view in range(6)]
        for view in self.early:
            losses[view].backward()
        return sum(each for view, each in enumerate(losses) if view not in self.early) + super().loss(-x, y) / 6


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_graphs(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


@pytest.fixture
def stacked(monkeypatch):
    """The stacked pools that have been made."""
    made, make = [], pools.StackedPool.__init__
    monkeypatch.setattr(pools.StackedPool, "__init__", lambda pool, earlier: made.append(make(pool, earlier)))
    return made


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("early", [(), (2,), (5,), (3, 0)])
def test_pending_calls_share_memory_whatever_the_order_of_their_backward_passes(with_graphs, stacked, backend, early):
    fast = compare(lambda: Views(early), with_graphs, {"backend": backend}, 2e-4, data=batches((4,) * 6))
    assert fast.region()["graph_replays"] >= 4 * 7 and 4 <= len(stacked) <= 10


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_stacked_call_that_ends_in_compiled_code_keeps_what_it_saves(with_graphs, stacked, backend):
    class Small(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1).sin()).tanh().exp()

    fast = compare(lambda: Views(net=Small(108, 2)), with_graphs, {"backend": backend}, 2e-4, data=batches((4,) * 6))
    assert fast.region()["graph_replays"] >= 4 * 7 and fast.region()["compiled_blocks"] == 1 and stacked


def test_a_replay_beneath_a_pending_call_would_show(monkeypatch):
    monkeypatch.setattr(pools.StackedPool, "busy", pools.Pool.is_held)
    fast = fit(lambda: Views((2,)), FastPath(backend="eager"), prepare_target("simulated", monkeypatch))
    assert torch.stack(fast.model.losses).isnan().any()


def test_a_call_that_stays_pending_does_not_make_the_stack_grow(with_graphs, stacked):
    class Keeping(Views):
        def loss(self, x, y):
            loss = super().loss(x, y)
            self.kept = self.net(x)
            return loss

    compare(Keeping, with_graphs, None, 2e-4, data=batches((4,) * 8)).assert_fast(with_graphs)
    assert 0 < len(stacked) <= 6


class Checkpointed(Dense):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Reversing(Dense):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -gradient / 10)

    def features(self, x):
        return self.Reverse.apply(super().features(x))


@pytest.mark.parametrize("net", [Checkpointed, Reversing])
def test_a_backward_pass_that_runs_python_is_not_stacked(with_graphs, stacked, net):
    compare(lambda: Views(net=net()), with_graphs, None, 2e-4, data=batches((4,) * 4)).assert_fast(with_graphs)
    assert not stacked


@pytest.mark.gpu
def test_pending_calls_reserve_what_they_save_and_not_what_they_use_meanwhile():
    class Wide(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                scale = x.mean().expand(1 << 26).clone().mean()  # 256 MiB
            return super().forward(x.flatten(1)) * scale

    class Many(Task):
        def loss(self, x, y):
            self.reserved = torch.cuda.memory_reserved()
            return sum(Task.loss(self, x + view / 16, y) for view in range(16)) / 160

    target = prepare_target("cuda", None)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fast = compare(lambda: Many(Wide(108, 2)), target, None, 2e-4)
    fast.assert_fast(target)
    assert fast.model.reserved - before < 6 << 28
