"""A call has been found to store or ignore some state, and then the model or the step uses it in another way."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath import FastPath
from lightning_fastpath.runtime.region_log import RegionLog
from tests.cudagraphs.test_breaks import rows
from tests.training import Task, assert_same_weights, compare, fit, prepare_target


@pytest.fixture(params=["simulated", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def train(request, monkeypatch):
    """Whether it falls back, and warns, is its own choice here. It must have run fast at some time."""
    target, fast_calls = prepare_target(request.param, monkeypatch), []
    monkeypatch.setattr(RegionLog, "count_fast_call", lambda log, replayed: fast_calls.append(replayed))

    def run(forward, step=None, flagged=(), **attributes):
        def make():
            net = type("Net", (nn.Module,), {"forward": forward})()
            net.first, net.last = nn.Linear(8, 8), nn.Linear(8, 8)
            vars(net).update({name: create() for name, create in attributes.items()})
            return type("Stepping", (Task,), {"loss": step or Task.loss})(net)

        plugin = FastPath(backend="eager" if target.graphs else "aot_eager")
        eager, fast = (fit(make, each, target, rows(22, flagged)) for each in (None, plugin))
        torch.testing.assert_close(fast.model.losses, eager.model.losses, rtol=1e-4, atol=1e-4)
        assert_same_weights(fast.model, eager.model, 1e-4)
        assert fast_calls and any(fast_calls) == target.graphs, plugin.report()

    return run


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_reads_what_the_step_and_the_call_have_stored(train, reentrant):
    def forward(net, x):
        net.mask = (x > 0).float()
        return checkpoint(lambda h: net.last((h + net.shift).tanh() * net.mask), net.first(x), use_reentrant=reentrant)

    def step(task, x, y):
        task.net.shift = y * 2
        return Task.loss(task, x, y)

    train(forward, step)


def test_a_reentrant_checkpoint_closes_over_an_input(train):
    def forward(net, x, context):
        return checkpoint(lambda h: net.last((h + context).tanh()), x.clone().requires_grad_(), use_reentrant=True)

    train(forward, lambda task, x, y: F.mse_loss(task.net(x, task.net.first(y)), y))


def recall(net):
    return torch.stack(net.bank[-4:]).mean(0)


@pytest.mark.parametrize("decided_by", ["attribute", "data"])
def test_a_list_that_was_only_appended_to_is_read(train, decided_by):
    def forward(net, x):
        net.bank.append((h := net.first(x).tanh()).detach())
        return net.last(h + recall(net) if (x[0, 0] > 8 if decided_by == "data" else net.is_warm) else h)

    def step(task, x, y):
        task.net.is_warm = task.global_step > 9
        return Task.loss(task, x, y)

    train(forward, step, flagged=[10, 13, 14], bank=list)


@pytest.mark.parametrize("replacement", [list, lambda: None])
def test_a_list_with_two_names_is_replaced(train, replacement):
    def forward(net, x):
        h = net.first(x)
        if net.keeps:
            net.kept.append(h)
            net.also.append(h.sin())
        return net.last(h)

    def step(task, x, y):
        net = task.net
        if task.global_step in (0, 11):
            net.kept = net.also = replacement() if task.global_step else []
            net.keeps = net.kept is not None
        loss = Task.loss(task, x, y) + sum(each.square().mean() for each in net.kept or ())
        if net.keeps:
            net.kept.clear()
        return loss

    train(forward, step)


def test_a_call_stores_and_then_raises(train):
    def forward(net, x):
        net.kept = (h := net.first(x)).detach()
        if net.stops:
            raise LookupError
        return net.last(h)

    def step(task, x, y):
        if task.global_step > 9:
            task.net.stops = True
            with pytest.raises(LookupError):
                task.net(y)
            y, task.net.stops = task.net.kept, False
        return Task.loss(task, x, y)

    train(forward, step, stops=bool)


def test_a_stored_value_holds_an_older_object(train):
    def forward(net, x):
        net.kept = {"hidden": (h := net.first(x)).detach(), "settings": net.settings}
        return net.last(h)

    def step(task, x, y):
        loss = Task.loss(task, x, y)
        assert task.net.kept["settings"] is task.net.settings
        return loss

    train(forward, step, settings=dict)


@pytest.mark.parametrize("first", [5, 14], ids=["in an audit", "later"])
@pytest.mark.parametrize("way", ["assigns", "appends"])
def test_a_rare_branch_leaves_a_loss_where_the_step_resets_it(train, way, first):
    def forward(net, x):
        h = net.first(x)
        if x[0, 0] > 8 and way == "assigns":
            net.extra = h.square().mean()
        elif x[0, 0] > 8:
            net.extras.append(h.square().mean())
        return net.last(h.tanh())

    def step(task, x, y):
        extras = task.net.extras = []
        task.net.extra = task.global_step / 1000
        return Task.loss(task, x, y) + task.net.extra + sum(extras)

    train(forward, step, flagged=[first, 15, 16, 20])


def test_a_changing_attribute_is_read_without_its_name(train):
    def step(task, x, y):
        task.net.settings.negative_slope = 0.1 + 0.3 * (task.global_step // 6)
        return Task.loss(task, x, y)

    settings = type("Settings", (), {})
    train(lambda net, x: net.last(F.leaky_relu(net.first(x), **vars(net.settings))), step, settings=settings)


def test_a_view_of_a_weight_that_moves_is_returned(train):
    def step(task, x, y):
        for weight in task.net.parameters():
            weight.data = weight.data * 0.9
        prediction, weight = task.net(x)
        task.losses.append((weight - vars(task).get("earlier", weight)).norm())
        task.earlier = weight
        return F.mse_loss(prediction, y)

    train(lambda net, x: (net.last(net.first(x).tanh()), net.last.weight.detach()[1:]), step)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.01 if gradient.abs().max() > 50 else gradient


@pytest.mark.parametrize("name", ["simulated-staged", pytest.param("cuda-staged", marks=pytest.mark.gpu)])
def test_a_backward_pass_reads_another_value_after_its_first_stage(name, monkeypatch):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](Clip.apply(self[0](x)).tanh())

    class Spiking(Task):
        def loss(self, x, y):
            return super().loss(x, y) * (1e4 if self.global_step == 14 else 1)

    target = prepare_target(name, monkeypatch)
    fast = compare(lambda: Spiking(Net(nn.Linear(8, 8), nn.Linear(8, 8))), target, None, 1e-3, data=rows(15))
    fast.assert_fast(target)
    assert fast.skipped("some backward passes")
