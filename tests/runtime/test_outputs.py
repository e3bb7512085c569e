"""What a step can see of a region's outputs and gradients is eager's."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from tests.training import CPU, ConvNet, Task, batches, compare

LATE = 6


class Chain(nn.Module):
    """Each output derives from the one before, and the last from the first directly too."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(108, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        first = self.a(x.flatten(1)).tanh()
        second = self.b(first).tanh()
        return self.c(second + first), second, first


def scale(outputs, loss, index):
    outputs[index].register_hook(lambda gradient: 3 * gradient)
    return loss


def retain(outputs, loss, index):
    outputs[index].retain_grad()
    loss.backward(retain_graph=True)
    return loss * (1 + outputs[index].grad.abs().sum())


def differentiate(outputs, loss, index, create_graph=False):
    (gradient,) = torch.autograd.grad(loss, outputs[index], retain_graph=True, create_graph=create_graph)
    return loss + (gradient * outputs[index]).sum()


USES = {
    "hook": scale,
    "node": lambda outputs, loss, index: outputs[index].grad_fn.register_prehook(lambda each: (3 * each[0],)) and loss,
    "retain_grad": retain,
    "grad": differentiate,
    "second order": lambda *args: differentiate(*args, create_graph=True),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("index", [1, 2])
@pytest.mark.parametrize("use", USES)
def test_outputs_derive_from_each_other(target, use, index, backend):
    class Using(Task):
        def loss(self, x, y):
            outputs = self.net(x)
            loss = F.mse_loss(outputs[0], y) + (outputs[1].square().mean() if index == 2 else 0)
            return USES[use](outputs, loss, index) if self.global_step == LATE else loss

        def optimizer_zero_grad(self, *args):
            if self.global_step != LATE:
                super().optimizer_zero_grad(*args)

    compare(lambda: Using(Chain()), target, {"backend": backend}, data=batches([4] * (LATE + 1))).assert_fast(target)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_views_and_identities_are_kept(target, backend):
    class Sharing(ConvNet):
        def forward(self, x):
            out = super().forward(x) * 1
            out.extra = {"penalty": out.square().mean()}
            return out[:, 0], out, out.detach(), x, x[1:], self.head.bias

    class Writing(Task):
        def loss(self, x, y):
            column, out, detached, same, rest, bias = self.net(x)
            assert same is x and bias is self.net.head.bias and rest.data_ptr() == x[1].data_ptr()
            penalty = out.extra["penalty"].detach()
            out.mul_(2)
            return F.mse_loss(column, y[:, 0]) * detached.abs().mean() + bias.square().sum() * penalty

    compare(lambda: Writing(Sharing()), target, {"backend": backend}).assert_fast(target)


INSIDE = {  # each is given the argument and the features, and returns what the step takes a gradient from
    "retain_grad": lambda x, features: features.retain_grad() or features,
    "new leaf": lambda x, features: features.detach().requires_grad_(),
    "argument": lambda x, features: x.requires_grad_(),
}


@pytest.mark.parametrize("kind", INSIDE)
def test_a_gradient_that_the_forward_pass_asks_for_arrives(target, kind):
    class Asking(ConvNet):
        def forward(self, x):
            features = self.features(x)
            return self.head(features.mean((2, 3))), INSIDE[kind](x, features)

    class Reading(Task):
        def loss(self, x, y):
            prediction, self.watched = self.net(x.clone())
            return F.mse_loss(prediction, y) + self.watched.square().mean()

        def on_after_backward(self):
            self.losses.append(self.watched.grad.sum())

    compare(lambda: Reading(Asking()), target, warns=1).assert_fast(target, "net.head")


@pytest.mark.parametrize("sizes", [[4] * 8, range(2, 12)])
def test_a_label_that_compiled_code_leaves_out_is_put_back(target, sizes):
    class Labelling(ConvNet):
        def forward(self, x):
            out = super().forward(x)
            if not torch.compiler.is_compiling():
                out.kind = types.SimpleNamespace(is_logits=True)
            return out

    class Checking(Task):
        def loss(self, x, y):
            out = self.net(x)
            return F.mse_loss(out, y) * out.kind.is_logits

    fast = compare(lambda: Checking(Labelling(nn.Identity)), target, {"backend": "aot_eager"}, data=batches(sizes))
    assert fast.region()["compiled_blocks"] and fast.region()["fast_calls"] >= 4


def test_an_attribute_of_an_argument_reaches_the_region(target):
    class Reading(ConvNet):
        def forward(self, x):
            return super().forward(x) * getattr(x, "weight", 1.0)

    class Marking(Task):
        def loss(self, x, y):
            (x := x.clone()).weight = y.abs()
            return super().loss(x, y)

    compare(lambda: Marking(Reading()), target).assert_fast(target)


def test_separate_heads_take_separate_backward_passes_and_no_more(target):
    class Heads(Chain):
        def forward(self, x):
            features = self.a(x.flatten(1)).tanh()
            return self.b(features), self.c(features.detach())

    class Separate(Task):
        def loss(self, x, y):
            first, second = (each.square().mean() for each in self.net(x))
            if self.global_step != LATE:
                return first + second
            (gradient,) = torch.autograd.grad(second, self.net.c.weight)
            with pytest.raises(RuntimeError, match="a second time"):
                second.backward()
            return first * gradient.norm()

    compare(lambda: Separate(Heads()), target).assert_fast(target)


@pytest.mark.parametrize("ramp", [0, 0.01])
def test_a_recomputed_pass_finds_the_state_of_its_forward_pass(target, ramp):
    class Scaled(ConvNet):
        def forward(self, x):
            return super().forward(x) * self.scale

    class Changing(Task):
        def loss(self, x, y):
            self.net.scale = 1.0 + ramp * self.global_step
            loss = super().loss(x, y)
            self.net.scale = 2.0
            if self.global_step == LATE:
                loss = loss + torch.autograd.grad(loss, self.net.head.weight, create_graph=True)[0].square().sum()
            return loss

    compare(lambda: Changing(Scaled()), target).assert_fast(CPU if ramp else target)


def test_a_weight_that_is_frozen_after_the_forward_pass_gets_no_gradient(target):
    class Freezing(Task):
        def on_before_backward(self, loss):
            self.net.stem.requires_grad_(self.global_step < 4)

        def on_train_batch_start(self, batch, batch_idx):
            self.net.stem.requires_grad_(True)

    compare(Freezing, target).assert_fast(target)


@pytest.mark.parametrize("kept", [True, False])
def test_a_hook_on_a_weights_own_node_gets_the_gradient(target, kept):
    class Hooking(Task):
        def loss(self, x, y):
            loss = super().loss(x, y)
            if self.global_step == 4:
                node = torch.autograd.graph.get_gradient_edge(self.net.head.weight).node
                node.register_prehook(lambda gradients: (3 * gradients[0],))
                self.node = node if kept else None
            return loss

    compare(Hooking, target).assert_fast(target)


@pytest.mark.parametrize("net", [ConvNet, Chain])
def test_a_kept_loss_holds_nothing_of_its_call(target, net):
    class Keeping(Task):
        kept = ()

        def loss(self, x, y):
            x = x.clone()
            loss = self.net(x)[0].square().mean()
            self.kept += ((loss, StorageWeakRef(x.untyped_storage())),)
            return loss

    fast = compare(lambda: Keeping(net()), target)
    fast.assert_fast(target)
    gc.collect()
    assert all(reference.expired() for _, reference in fast.model.kept[4:])


@pytest.mark.parametrize("every", [1, 4])
def test_weights_that_are_swapped_out_are_not_kept(target, every):
    class Swapping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx % every:
                return
            self.net.head.weight.data = self.net.head.weight.data * 0.99
            vars(self).setdefault("storages", []).append(weakref.ref(self.net.head.weight.untyped_storage()))

        def on_train_start(self):
            gc.disable()  # a GPU fills up long before Python collects

        def on_train_epoch_end(self):
            gc.enable()
            self.alive = sum(reference() is not None for reference in self.storages)

    assert compare(Swapping, target, data=batches([4] * 32)).model.alive <= 4


def test_heads_that_take_turns_keep_their_entries():
    class Rotating(Task):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(nn.Linear(8, 2) for _ in range(5))

        def on_train_batch_start(self, batch, batch_idx):
            self.net.head = self.heads[batch_idx % 5]

    assert compare(Rotating, data=batches([4] * 40)).region()["fast_calls"] >= 25
