"""Graphs share a pool's memory, and the simulated ones show a fault in that as CUDA's would."""

import pytest
import torch

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import entry, pools
from lightning_fastpath.cudagraphs.buffers import weak_ref_tensor
from tests import simulated_graphs
from tests.training import ConvNet, compare, fit, prepare_target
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
