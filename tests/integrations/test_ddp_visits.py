"""DDP's options that depend on how often, and when, a backward pass reaches each parameter."""

from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath, accelerate
from lightning_fastpath.api import report
from tests.integrations.test_ddp_flags import (  # noqa: F401 (the fixture)
    STATIC,
    CalledTwice,
    Checkpointed,
    Reduced,
    Unused,
    UnusedOutput,
    compare,
    halve,
    process_group,
)
from tests.training import CPU, assert_same_weights, batches, fit


class Shared(Checkpointed):
    def middle(self, h):
        return super().middle(super().middle(h))


class SharedWithOutside(Checkpointed):
    def middle(self, h):
        return super().middle(self.block(h))


class CheckpointedOutside(Reduced):
    def predict(self, x):
        shift = checkpoint(self.net.block, self.net.first(x.flatten(1)), use_reentrant=True)
        return super().predict(x) + shift[:, :2]


@pytest.mark.parametrize("net", [Unused, UnusedOutput])
@pytest.mark.parametrize("task", [Reduced, CheckpointedOutside])
def test_a_static_graph_sees_no_visit_to_a_weight_that_a_region_does_not_use(target, task, net):
    fast = compare(partial(task, net), target, STATIC)
    assert fast.region()["status"] == "active" and fast.region()["fast_calls"] >= 4


@pytest.mark.parametrize("net", [Unused, UnusedOutput, Checkpointed])
def test_compiled_code_makes_eagers_visits_too(net):
    fast = compare(lambda: Reduced(net).eval(), CPU, {**STATIC, "gradient_as_bucket_view": True}, "aot_eager")
    assert fast.region()["fast_calls"] >= 4


@pytest.mark.parametrize(
    ("task", "net"), [(Reduced, Shared), (Reduced, SharedWithOutside), (CalledTwice, Checkpointed)]
)
def test_a_static_graph_that_counts_on_several_gradients_for_a_weight_gets_them(target, task, net):
    fast = compare(partial(task, net), target, STATIC)
    assert "static_graph" in fast.region()["reason"] and len(fast.warnings) == 1


def test_a_weight_that_a_static_graph_starts_to_use_is_an_error_as_in_eager(target):
    class Changing(Reduced):
        def predict(self, x):
            output, spare = self.net(x)
            return output + spare[:, :2] if self.global_step == 6 else output

    model = Changing(UnusedOutput)
    with pytest.raises(RuntimeError, match="graph has changed"):
        fit(lambda: model, FastPath(backend="eager"), target, strategy=DDPStrategy(static_graph=True))
    assert len(model.losses) == 7


@pytest.mark.parametrize("net", [Unused, Shared])
def test_a_static_graph_around_an_accelerated_module(net):
    def train(prepare):
        torch.manual_seed(0)
        ddp = DistributedDataParallel(prepare(net()), static_graph=True)
        ddp.register_comm_hook(None, halve)
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.05)
        for x, y in batches():
            optimizer.zero_grad()
            (ddp(x) - y).square().mean().backward()
            optimizer.step()
        return ddp.module

    fast = train(partial(accelerate, backend="eager"))
    assert_same_weights(fast, train(lambda module: module))
    region = report(fast).regions[0]
    assert region.fast_calls >= 4 if net is Unused else "static_graph" in region.reason


def test_a_delayed_all_reduce_finds_the_gradients_that_it_is_to_send(target, monkeypatch):
    def flags(model):
        delayed = [pair for pair in model.named_parameters() if not pair[0].startswith("net.first")]
        return {"delay_all_reduce_named_params": delayed, "param_to_hook_all_reduce": model.net.first.weight}

    class Zeroing(Reduced):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)  # the gradients are views of DDP's buffer

    monkeypatch.setattr(
        distributed, "all_reduce", lambda tensor, *_, **__: tensor.is_floating_point() and tensor.div_(2)
    )
    assert "delayed all-reduce" in compare(Zeroing, target, flags).region()["reason"]
