"""A graph replays the Python of a custom backward pass no more than that of the forward pass."""

import functools

import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from tests.training import Block, ConvNet, Task, compare


def opaque(function):
    return lambda *args: function(*args)


DECORATORS = {"none": lambda function: function, "once": once_differentiable, "opaque": opaque}


def reversing(decorate=DECORATORS["none"], effect=lambda net, gradient: None):
    class Reversal(torch.autograd.Function):
        strength = 0.1

        @staticmethod
        def forward(ctx, x, net):
            ctx.net = net
            return x.clone()

        @staticmethod
        @decorate
        def backward(ctx, gradient):
            effect(ctx.net, gradient)
            return -Reversal.strength * gradient, None

    class Reversed(ConvNet):
        function = Reversal

        def __init__(self):
            super().__init__()
            self.seen = []
            self.register_buffer("total", torch.zeros(()))

        def features(self, x):
            return Reversal.apply(super().features(x), self)

    return Reversed()


@pytest.mark.parametrize("decorator", DECORATORS)
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward"])
def test_a_change_of_what_it_reads_is_seen(target, decorator, hook):
    def change(task, *_):
        task.net.function.strength = 0.1 if task.global_step < 4 else 1.0

    changing = type("Changing", (Task,), {hook: change})
    compare(lambda: changing(reversing(DECORATORS[decorator])), target).assert_fast(target)


EFFECTS = {
    "list": lambda net, gradient: net.seen.append(1),
    "buffer": lambda net, gradient: net.total.add_(gradient.abs().sum()),
    "class attribute": lambda net, gradient: setattr(net.function, "strength", net.function.strength * 1.5),
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_side_effect_happens_once_a_step(target, kind):
    fast = compare(lambda: Task(reversing(effect=EFFECTS[kind])), target, warns=1)
    assert "backward pass has a side effect" in fast.region()["reason"]
    assert len(fast.model.net.seen) == 8 * (kind == "list")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_updates_a_norms_statistics_twice_as_in_eager(reentrant):
    class Checkpointed(Block):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm2d(8)

        def forward(self, x):
            return checkpoint(functools.partial(Block.forward, self), x, use_reentrant=reentrant)

    fast = compare(lambda: Task(ConvNet(Checkpointed)), options={"backend": "aot_eager"}, warns=1)
    assert "after the backward pass differs" in fast.warnings[0]
