"""Hooks are code, what a call stores is an output, and what moves between calls is an input."""

import copy
import dataclasses

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from tests.cudagraphs.test_breaks import rows
from tests.training import CPU, Task, compare, prepare_target


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


OPTIONS = pytest.mark.parametrize(
    "options", [{"backend": "eager"}, {"backend": "aot_eager"}], ids=["eager", "compiled"]
)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, finish=lambda net, x: x):
        super().__init__()
        self.layers, self.finish = nn.ModuleList([Layer(), Layer()]), finish

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.finish(self, x)


def train(make, target, options=None, regions=1, **arguments):
    fast = compare(make, target, options, 1e-4, **{"data": rows(16), **arguments})
    assert len(fast.report["regions"]) == regions, fast.fastpath.report()
    for region in fast.report["regions"]:
        fast.assert_fast(target, region["path"])
        assert region["graph_replays"] in (0, region["fast_calls"]) and region["fast_calls"] >= 8
    return fast


HOOKS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "output": lambda layer: layer.register_forward_hook(lambda module, args, output: output * 0.5),
    "input": lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0].relu()),
    "leaf": lambda layer: layer.register_forward_hook(lambda *args: args[2] + args[2].detach().requires_grad_()),
}


@OPTIONS
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_in_one_of_two_equal_blocks(target, options, kind):
    class Hooked(Task):
        def __init__(self):
            super().__init__(Net())
            HOOKS[kind](self.net.layers[1].up)

        def on_train_batch_end(self, *_):
            self.losses.append(self.net.layers[1].up.weight.detach().norm())

    train(Hooked, target, options)


@OPTIONS
@pytest.mark.parametrize("change", ["state", "other hook", "removed"])
def test_a_hook_that_changes_in_mid_run(target, options, change):
    class Changing(Task):
        def __init__(self):
            super().__init__(Net())
            self.setting = setting = {"scale": 0.5}
            self.handle = self.net.layers[0].up.register_forward_hook(lambda *args: args[2] * setting["scale"])

        def on_train_batch_start(self, batch, index):
            if index == 7 and change == "state":
                self.setting["scale"] = 2.0
            elif index == 7:
                self.handle.remove()
                if change == "other hook":
                    self.net.layers[0].up.register_forward_hook(lambda *args: -args[2])

    train(Changing, target, options)


class Extracting(Task):
    """The loss reads what hooks have kept."""

    def __init__(self, way):
        super().__init__(Net())
        self.way, self.features = way, [] if "list" in way else {}
        for index, layer in enumerate(self.net.layers):
            layer.up.register_forward_hook(self.keeper(index))

    def keeper(self, index):
        def append(module, args, output):
            self.features.append(output)

        def assign(module, args, output):
            self.features[index] = output

        return append if "list" in self.way else assign

    def loss(self, x, y):
        if "new" in self.way:
            self.features = type(self.features)()
        elif "cleared" in self.way:
            self.features.clear()
        loss = super().loss(x, y) + (super().loss(-x, y) if "twice" in self.way else 0)
        kept = self.features[-4 if "twice" in self.way else -2 :] if "list" in self.way else self.features.values()
        self.losses.append(torch.tensor(float(len(self.features)), device=x.device))
        return loss + sum((place + 1) * each.square().mean() for place, each in enumerate(kept)) / 10


@OPTIONS
@pytest.mark.parametrize(
    "way", ["new list", "cleared list", "growing list", "cleared list, twice", "new dict", "cleared dict", "same dict"]
)
def test_features_that_hooks_keep(target, options, way):
    train(lambda: Extracting(way), target, options)


@OPTIONS
@pytest.mark.parametrize("way", ["growing list", "new dict"])
def test_features_that_hooks_keep_without_graphs(options, way):
    train(lambda: Extracting(way), CPU, options)


def keep(net, x):
    net.kept = {"hidden": x.sin(), "note": "text"}
    return x


def carry(net, x):
    x = x + 0.5 * net.carried
    net.carried = x.detach()
    return x


def reset_by_size(net, x):
    """It looks at the old tensor's shape, and at nothing else of it."""
    scale = 1.0 if len(net.carried) == len(x) else 3.0
    net.carried = x.detach()
    return x * scale


def rebind(net, x):
    net.size, net.parts = x.shape, [each.to(x) for each in net.parts]
    return x + net.parts[0]


@OPTIONS
def test_a_stored_tensor_has_its_gradient(target, options):
    class Keeping(Task):
        def loss(self, x, y):
            return super().loss(x, y) + self.net.kept["hidden"].mean() * len(self.net.kept["note"])

    train(lambda: Keeping(Net(keep)), target, options)


@OPTIONS
@pytest.mark.parametrize("finish", [carry, reset_by_size])
@pytest.mark.parametrize("as_buffer", [False, True])
def test_state_that_is_carried_from_call_to_call(target, options, finish, as_buffer):
    class Carrying(Task):
        def __init__(self):
            super().__init__(Net(finish))
            if as_buffer:
                self.net.register_buffer("carried", torch.zeros(6, 8))

        def on_train_batch_start(self, batch, index):
            if index in (0, 13):
                self.net.carried = torch.zeros(1 if index else 6, 8, device=self.device)

    train(Carrying, target, options)


def test_rebinding_an_equal_value_is_no_change(target):
    class Rebinding(Task):
        def on_train_batch_start(self, batch, index):
            if index == 0:
                self.net.parts = [torch.ones(8, device=self.device)]
            elif index == 9:
                self.net.parts[0] = torch.zeros(8, device=self.device)

    train(lambda: Rebinding(Net(rebind)), target)


def test_a_list_whose_length_is_read_is_not_replayed_over(target):
    def finish(net, x):
        net.history.append(x.detach())
        return x / len(net.history)

    def make():
        net = Net(finish)
        net.history = []
        return Task(net)

    assert len(compare(make, target, data=rows(12), warns=1).model.net.history) == 12


def test_a_second_backward_pass_stores_nothing_again(target):
    class Twice(Extracting):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 10:
                loss.backward(retain_graph=True)
            return loss

    assert train(lambda: Twice("growing list"), target).skipped("some backward passes")


def test_a_tensor_that_the_step_replaces_is_an_input(target):
    class Conditioning(Task):
        def loss(self, x, y):
            self.net.shift = y.mean(0)
            return super().loss(x, y)

    train(lambda: Conditioning(Net(lambda net, x: x + net.shift)), target)


@OPTIONS
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_teacher_whose_weights_move(target, options, precision):
    class Distilling(Task):
        def __init__(self):
            super().__init__(nn.Sequential(Layer(), nn.BatchNorm1d(8), Layer()))
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def loss(self, x, y):
            self.earlier = [(each.data, each.clone()) for each in self.teacher.parameters()]
            for ours, theirs in zip(self.net.parameters(), self.teacher.parameters(), strict=True):
                theirs.data = 0.7 * theirs.data + 0.3 * ours.data
            self.teacher[1].running_mean.data = self.teacher[1].running_mean * 0.9
            loss = F.mse_loss(self.net(x), self.teacher(x) + y)
            assert all(torch.equal(*pair) for pair in self.earlier)
            return loss

    tolerance = 1e-4 if precision == "32-true" else 2e-2
    fast = compare(Distilling, target, options, tolerance, data=rows(16), precision=precision)
    assert fast.region("teacher")["fast_calls"] >= 10
    assert fast.region("teacher")["graph_replays"] == fast.region("teacher")["fast_calls"] * target.graphs


def test_weights_that_move_while_a_call_waits_for_its_backward_pass(target):
    class Perturbed(Task):
        def loss(self, x, y):
            for weight in self.net.parameters():
                weight.data = weight.data * 0.99
            loss = super().loss(x, y)
            if self.global_step != 10:
                return loss
            for weight in self.net.parameters():
                weight.data = weight.data * 0.5
            return loss + super().loss(x, y)

    train(lambda: Perturbed(Net()), target)


class Recurrent(nn.Module):
    def __init__(self, kind, flattens, **options):
        super().__init__()
        self.rnn, self.flattens = kind(8, 8, num_layers=2, bidirectional=True, **options), flattens
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.head(self.rnn(x[:, None])[0][:, 0])


@OPTIONS
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn(target, options, kind, flattens):
    class Evaluating(Task):
        def on_train_batch_end(self, outputs, batch, index):
            self.losses.append(self.net(batch[0]).detach().sum())

    assert train(lambda: Evaluating(Recurrent(kind, flattens)), target, options).region()["fast_calls"] >= 13


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_an_rnn_under_autocast(precision):
    target = prepare_target("cuda", None)
    compare(lambda: Task(Recurrent(nn.LSTM, True)), target, None, 2e-2, data=rows(), precision=precision).assert_fast(
        target
    )


def test_many_calls_before_one_backward_pass(target):
    class Unrolled(Task):
        def loss(self, x, y):
            for _ in range(20):
                x = self.net(x).tanh()
            return F.mse_loss(x, y)

    assert train(lambda: Unrolled(Net()), target, data=rows(6)).region()["fast_calls"] == 20 * 4


def test_a_graph_batch_is_an_argument_like_any_other(target):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_add_pool

    class GraphNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = GCNConv(8, 8), nn.Linear(8, 8)

        def forward(self, batch):
            return self.head(global_add_pool(self.conv(batch.x, batch.edge_index), batch.batch, batch.num_graphs))

    class Graphs(Task):
        def loss(self, x, y):
            edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
            batch = Batch.from_data_list([Data(each, edges) for each in x.cpu().split(3)])
            return super().loss(batch.to(x.device), y[:2])

    train(lambda: Graphs(GraphNet()), target)


@pytest.mark.parametrize("use", ["none", "computed name", "late", "written"])
def test_state_that_changes_between_calls_matters_only_if_the_call_uses_it(target, use):
    def finish(net, x):
        if use == "written":
            net.metric._update_count += 1
        is_read = use == "computed name" or (use == "late" and net.is_late)
        return x * net.metric.scale / (getattr(net.metric, "_update_" + net.word) + 1 if is_read else 1)

    class Measuring(Task):
        def __init__(self):
            super().__init__(Net(finish))
            self.net.metric, self.net.word = torchmetrics.MeanSquaredError(), "count"
            self.net.metric.scale = 0.5

        def loss(self, x, y):
            self.net.is_late = self.global_step > 9
            return self.net.metric(self.net(x), y)  # its sums keep the graphs of all earlier steps

    if use == "none":
        train(Measuring, target)
    else:
        compare(Measuring, target, tolerance=1e-4, warns=use == "written", data=rows(16))


@OPTIONS
@pytest.mark.parametrize("sizes", [[6] * 12, range(3, 15)], ids=["fixed", "varying"])
def test_a_state_from_the_last_step_that_the_call_detaches(target, options, sizes):
    class Stateful(Net):
        def forward(self, x, state):
            return super().forward(x + state.detach().mean(0))

    class Truncating(Task):
        state = None

        def loss(self, x, y):
            x = x[:1].repeat(sizes[self.global_step], 1)
            self.state = self.net(x, x if self.state is None else self.state).tanh()
            return self.state.square().mean()

    assert compare(lambda: Truncating(Stateful()), target, options, data=rows(12)).region()["fast_calls"] > 5


def test_a_batch_with_slots(target):
    @dataclasses.dataclass(slots=True)
    class Molecules:
        atoms: torch.Tensor
        count: int

    class Reading(Net):
        def forward(self, batch):
            return Molecules(super().forward(batch.atoms) / batch.count, batch.count)

    class Predicting(Task):
        def loss(self, x, y):
            return F.mse_loss(self.net(Molecules(x, 2)).atoms, y)

    train(lambda: Predicting(Reading()), target)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_buffer_that_a_second_call_overwrites_before_the_backward_pass(target, backend):
    def finish(net, x):
        net.level.mul_(0.5).add_(x.detach().abs().mean())
        return x * net.level.clone()

    class Twice(Task):
        def __init__(self):
            super().__init__(nn.Sequential(Net(finish)))
            self.net[0].layers = nn.ModuleList([nn.utils.spectral_norm(nn.Linear(8, 8))])
            self.net[0].register_buffer("level", torch.ones(1))

        def loss(self, x, y):
            return (super().loss(x, y) + super().loss(3 * x, y)) / 10

    assert not train(Twice, target, {"backend": backend}).skipped("some backward passes")
