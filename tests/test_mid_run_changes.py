"""Seeded schedules of changes to state, hooks and the use of autograd train as in eager."""

import collections
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from lightning_fastpath import FastPath
from tests.training import Task, assert_same_weights, batches, fit

STEPS = 16


def new_net():
    class Reversal(torch.autograd.Function):
        strength = 0.5
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * Reversal.strength)

    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear, self.dropout = nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Dropout(0.1)

        def forward(self, x):
            weight = self.linear.weight * getattr(self.linear.weight, "mask", 1)
            return x + self.dropout(F.linear(self.norm(x), weight, self.linear.bias).tanh()) * getattr(self, "gain", 1)

    class Net(nn.Module):
        reversal = Reversal

        def __init__(self):
            super().__init__()
            self.stem, self.units, self.head = nn.Linear(108, 6), nn.Sequential(Unit(), Unit()), nn.Linear(6, 2)
            self.settings = collections.UserDict(temperature=1.0)

        def forward(self, x):
            features = self.units(Reversal.apply(self.stem(x.flatten(1))))
            logits = self.head(features) / self.settings["temperature"]
            logits.penalty = features.square().mean()
            return logits, features, features[:, 0]

    return Net()


def wrap(task):
    original = task.net.forward
    task.net.forward = lambda x: original(0.5 * x)


def hook_node(task):
    task.nodes.append(get_gradient_edge(task.net.head.bias).node)
    task.nodes[-1].register_prehook(lambda gradients: (2 * gradients[0],))


def swap_memory(task):
    task.net.stem.weight.data = task.net.stem.weight.data * 0.8


def hooking(register):
    return lambda task: task.handles.append(register(task.net))


BEFORE_FORWARD = [
    lambda task: setattr(task.net.units[0].linear.weight, "mask", (task.net.units[0].linear.weight > 0).float()),
    lambda task: setattr(type(task.net.units[0]), "gain", 0.5),
    lambda task: task.net.settings.update(temperature=2.0),
    lambda task: task.net.units[1].eval(),
    lambda task: [handle.remove() for handle in task.handles],
    hooking(lambda net: net.units[0].register_forward_hook(lambda *call: call[2] * 0.7)),
    hooking(lambda net: net.head.register_full_backward_hook(lambda _, given, __: (given[0] * 0.5,))),
    hooking(lambda net: net.head.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))),
    wrap,
    hook_node,
    swap_memory,
]


def by_features(task, logits, features, loss, create_graph):
    (gradient,) = torch.autograd.grad(loss, features, retain_graph=True, create_graph=create_graph)
    return loss + (gradient * features).sum()


AFTER_FORWARD = [  # each may return another loss
    lambda task, logits, features, loss: features.register_hook(lambda gradient: -gradient) and None,
    lambda task, logits, features, loss: features.retain_grad(),
    lambda task, logits, features, loss: loss + logits.penalty,
    lambda task, logits, features, loss: loss.backward(retain_graph=True),
    lambda task, logits, features, loss: loss.backward(inputs=[task.net.head.weight], retain_graph=True),
    lambda task, logits, features, loss: task.net.stem.requires_grad_(False) and None,
    lambda task, logits, features, loss: setattr(task.net.reversal, "strength", -1.0),
    partial(by_features, create_graph=False),
    partial(by_features, create_graph=True),
]


class Scheduled(Task):
    automatic_optimization = was_fast = False

    def __init__(self, seed):
        super().__init__(new_net())
        draw, self.handles, self.nodes = random.Random(seed), [], []
        self.before = {draw.randrange(5, STEPS): draw.choice(BEFORE_FORWARD) for _ in range(2)}
        self.after = {draw.randrange(5, STEPS): draw.choice(AFTER_FORWARD) for _ in range(2)}

    def training_step(self, batch, batch_idx):
        self.net.stem.requires_grad_(True)
        self.before.get(batch_idx, id)(self)
        logits, features, column = self.net(batch[0])
        self.was_fast |= batch_idx == 4 and "OutputFunction" in logits.grad_fn.name()
        loss = F.mse_loss(logits, batch[1]) + 0.1 * column.square().mean()
        other = self.after.get(batch_idx, lambda *_: None)(self, logits, features, loss)
        self.manual_backward(loss if other is None else other)
        self.losses.append(loss.detach() + (features.grad.sum() if features.retains_grad else 0))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize("seed", range(20))
def test_any_schedule_trains_as_in_eager(target, seed):
    fastpath = FastPath(backend="aot_eager" if seed % 5 == 0 else "eager")
    eager, fast = (fit(partial(Scheduled, seed), each, target, batches([6] * STEPS)) for each in (None, fastpath))
    torch.testing.assert_close(fast.model.losses, eager.model.losses, rtol=1e-4, atol=1e-4)
    assert_same_weights(fast.model, eager.model, 1e-4)
    assert not any("no guard can see" in warning for warning in fast.warnings)
    assert fast.model.was_fast
