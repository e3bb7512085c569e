"""DDP's options, on one rank. Its reducer runs all the same, and a hook that halves each bucket shows that it has."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import stages
from tests.training import Task, assert_same_weights, fit


@pytest.fixture(autouse=True)
def process_group(monkeypatch):
    monkeypatch.setattr(stages, "MIN_STAGE_BYTES", 1)
    with mock.patch.dict(os.environ):
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        yield
        distributed.destroy_process_group()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(108, 4), nn.Linear(4, 2)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.1), nn.Tanh())

    def middle(self, h):
        return self.block(h)

    def forward(self, x):
        return self.last(self.middle(self.first(x.flatten(1))))


class Unused(Net):
    def middle(self, h):
        return h.clamp(-1e4, 1e4) if h.isinf().any() else h


class UnusedOutput(Net):
    def forward(self, x):
        h = self.first(x.flatten(1))
        return self.last(h), self.block(h)


class Checkpointed(Net):
    def middle(self, h):
        return checkpoint(self.block, h, use_reentrant=True)


def halve(_, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer().div_(2))
    return future


class Reduced(Task):
    def __init__(self, net=Net):
        super().__init__(net())

    def on_fit_start(self):
        self.trainer.model.register_comm_hook(None, halve)

    def predict(self, x):
        output = self.net(x)
        return output[0] if isinstance(output, tuple) else output

    def loss(self, x, y):
        return F.mse_loss(self.predict(x), y)


class CalledTwice(Reduced):
    def predict(self, x):
        return super().predict(x) + super().predict(-x)


def compare(make_model, target, flags, backend="eager", **arguments):
    """``flags`` may be a function of the model."""
    runs = []
    for plugin in (None, FastPath(backend=backend, regions=["net"])):
        torch.manual_seed(0)
        model = make_model()
        strategy = DDPStrategy(**flags(model) if callable(flags) else flags, process_group_backend="gloo")
        runs.append(fit(lambda model=model: model, plugin, target, strategy=strategy, **arguments))
    assert_same_weights(runs[1].model, runs[0].model, 1e-4)
    return runs[1]


STATIC, FIND = {"static_graph": True}, {"find_unused_parameters": True}


@pytest.mark.parametrize(
    ("task", "net", "flags", "accumulated"),
    [
        (Reduced, Net, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}, 2),
        (CalledTwice, Net, {"broadcast_buffers": False}, 2),
        (CalledTwice, Net, STATIC, 1),
        (Reduced, Checkpointed, STATIC, 1),
        (Reduced, Unused, FIND, 2),
        (Reduced, UnusedOutput, {**FIND, "gradient_as_bucket_view": True}, 2),
    ],
)
def test_a_region_stays_fast_and_trains_as_eager_does(target, task, net, flags, accumulated):
    fast = compare(partial(task, net), target, flags, accumulate_grad_batches=accumulated)
    assert fast.region()["status"] == "active" and fast.region()["fast_calls"] >= 4
