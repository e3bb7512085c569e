"""Where the host is involved, a graph is broken at that operator and nowhere else."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath.analysis import host
from lightning_fastpath.api import accelerate, report
from lightning_fastpath.cudagraphs import breaks
from lightning_fastpath.runtime import region
from tests.training import Task, compare, prepare_target

STEPS = 24


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    if request.param == "simulated":  # there, the host is wherever float64 is
        monkeypatch.setattr(host, "is_on_host", lambda tensor, _: tensor.dtype == torch.float64)
    return prepare_target(request.param, monkeypatch)


@pytest.fixture(params=["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def options(request, target):
    if request.param == "inductor" and target.accelerator == "cpu":
        pytest.skip("simulated graphs take a call of Inductor's code as a whole, and cannot break inside it")
    return {"backend": request.param}


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle
        self.norm, self.table = nn.BatchNorm1d(8), torch.linspace(0, 1, 8, dtype=torch.float64)

    def forward(self, x):
        return self.last(self.middle(self, self.norm(self.first(x))))


def rows(steps=STEPS, flagged=()):
    """The first element of a flagged batch is large."""
    generator = torch.Generator().manual_seed(1)
    pairs = [[torch.randn(6, 8, generator=generator) for _ in "xy"] for _ in range(steps)]
    for index in flagged:
        pairs[index][0][0, 0] = 9.0
    return torch.utils.data.DataLoader(pairs, batch_size=None)


def train(middle, target, options=None, task=Task, **arguments):
    return compare(lambda: task(Net(middle)), target, options, 2e-4, **{"data": rows(), **arguments})


def assert_replayed(fast, share=1.0):
    (row,) = fast.report["regions"]
    assert row["status"] == "active" and row["fast_calls"] >= STEPS - 5, fast.fastpath.report()
    assert row["graph_replays"] >= share * row["fast_calls"], fast.fastpath.report()


def draw(*shape):
    return torch.rand(shape, dtype=torch.float64)


HOST_WORK = {
    "constant": lambda net, h: h * torch.exp(-torch.arange(8, dtype=torch.float64) / 8).to(h),
    "literal": lambda net, h: h + torch.tensor([0.5, 1.0] * 4, device=h.device),
    "list of indices": lambda net, h: h[:, [1, 0, 3, 2, 5, 4, 7, 7]],
    "copy into a slice": lambda net, h: h * h.new_ones(2, 8)[0].copy_(torch.ones(8, dtype=torch.float64) * 3),
    "table": lambda net, h: h + net.table.to(h),
    "noise": lambda net, h: h + (draw(6, 8) - 0.5).to(h),
    "noise added in place": lambda net, h: h * torch.ones(8, dtype=torch.float64).add_(draw(8)).to(h),
    "random scalar": lambda net, h: h * draw().to(h),
    "layer drop that never drops": lambda net, h: h if draw() < 0.0 else h.tanh(),
}


@pytest.mark.parametrize("kind", HOST_WORK)
def test_host_work_is_lifted_out(target, options, kind):
    assert_replayed(train(HOST_WORK[kind], target, options))


@pytest.mark.gpu
@pytest.mark.parametrize("middle", [lambda net, h: h * torch.rand(()), lambda net, h: h[torch.randperm(6)]])
def test_a_draw_that_a_kernel_takes_from_the_host(middle):
    assert_replayed(train(middle, prepare_target("cuda", None), {"backend": "inductor"}))


@pytest.mark.parametrize("read", [lambda u: u < 0.5, lambda u: (u < 0.8).tolist()[0]], ids=["bool", "tolist"])
def test_a_draw_on_the_host_chooses_among_graphs(target, options, read, monkeypatch):
    monkeypatch.setattr(region, "reads_vary", lambda *_: False)  # two draws that differ would split it at once
    assert_replayed(train(lambda net, h: h.sin() if read(draw(1)) else h.tanh(), target, options), 0.8)


def test_a_table_on_the_host_may_change(target):
    class Changing(Task):
        def on_train_batch_start(self, batch, index):
            if index == 12:
                self.net.table[3] = 5.0

    assert_replayed(train(HOST_WORK["table"], target, task=Changing))


READS = {
    "assert": lambda net, h: h if torch.isfinite(h).all() else 1 / 0,
    "distribution": lambda net, h: h + torch.distributions.Normal(h, h.exp()).entropy(),
    "count": lambda net, h: h * int((h > -100).sum()) / 48,
    "bincount": lambda net, h: h * torch.bincount(h.argmax(1), minlength=8),
    "mask": lambda net, h: h + h[h.argsort(1) < 2].view(6, 2).mean(),
    "solver": lambda net, h: h @ torch.linalg.inv(0.01 * h.T @ h + torch.eye(8, device=h.device)),
}


@pytest.mark.parametrize("kind", READS)
def test_a_read_that_gives_the_same_value_is_replayed(target, options, kind):
    assert_replayed(train(READS[kind], target, options))


def test_a_write_through_a_mask_is_replayed(target):
    assert_replayed(train(lambda net, h: h.clone().index_put_((h.argsort(1) < 1,), h[:, 0] * 2), target))


class Branching(Net):
    def forward(self, x):
        h = self.norm(F.dropout(self.first(x), 0.3))  # a graph that stops at the read has run these
        return self.last(h) * 0.5 if x[0, 0] > 8 else self.last(h.tanh())


@pytest.mark.parametrize("accumulated", [1, 2])
def test_each_path_that_values_choose_has_its_graph(target, options, accumulated):
    data = rows(flagged=[7, 8, 11, 15, 16, 17, 20])
    fast = compare(lambda: Task(Branching(None)), target, options, 2e-4, data=data, accumulate_grad_batches=accumulated)
    assert_replayed(fast, 0.9)


def test_pending_calls_on_different_paths(target):
    class Thrice(Task):
        def loss(self, x, y):
            return super().loss(x, y) + super().loss(x.flip(0), y) + super().loss(x * 0.95, y)

    fast = compare(lambda: Thrice(Branching(None)), target, None, 2e-4, data=rows(flagged=[6, 9, 10]))
    assert fast.region()["graph_replays"] > 2 * STEPS


def test_no_graph_runs_past_a_read_that_has_changed(target):
    """On a GPU the index would end the process."""

    class Lookup(Net):
        def forward(self, x):
            index = (x[:, 0] > 8).long() * 1000
            if index.max() > 5:
                index = index.clamp(max=5)
            return self.last(self.first(x)[index])

    assert_replayed(compare(lambda: Task(Lookup(None)), target, data=rows(flagged=[9, 14])))


@pytest.mark.parametrize("kind", ["distribution", "solver"])
def test_an_exception_is_eagers(target, kind):
    middle = {
        "distribution": lambda net, h: torch.distributions.Normal(h, net.scale).entropy() + h,
        "solver": lambda net, h: h @ torch.linalg.inv(torch.eye(8, device=h.device) * net.scale),
    }
    net = Net(middle[kind])
    net.register_buffer("scale", torch.ones(()))
    net, x = accelerate(net.to(target.accelerator), backend="eager"), torch.randn(6, 8, device=target.accelerator)
    for _ in range(8):
        net(x).sum().backward()
    replays = report(net).regions[0].graph_replays
    net.scale.zero_()
    with pytest.raises(ValueError if kind == "distribution" else torch.linalg.LinAlgError):
        net(x)
    assert net.norm.num_batches_tracked == 9
    net.scale.fill_(2.0)
    net(x).sum().backward()
    assert report(net).regions[0].graph_replays == replays + 1 > 2


def test_values_that_start_to_change_cost_a_bounded_number_of_captures(target):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1.0 if x[0, 0] < 8 else float(x[1, 1]))

    fast = compare(lambda: Task(Counting(8, 8)), target, data=rows(40, flagged=range(8, 40)))
    assert 5 < fast.region()["graph_replays"] < 14 and "keep changing" in fast.skipped("cuda_graphs")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
def test_a_checkpoint_draws_the_same_masks_again(target, options, reentrant, calls):
    def middle(net, h):
        for _ in range(2):
            h = F.dropout(checkpoint(lambda h: F.dropout(net.last(h), 0.4).tanh(), h, use_reentrant=reentrant), 0.1)
        return h

    class Several(Task):
        def loss(self, x, y):
            return sum(Task.loss(self, x + shift, y) for shift in range(calls))

    assert_replayed(train(middle, target, options, Several))


@torch.library.custom_op("fastpath_tests::scaled_by_count", mutates_args=())
def scaled_by_count(x: torch.Tensor) -> torch.Tensor:
    return x * (x > 0).sum().item()


@pytest.mark.gpu
def test_a_librarys_operator_that_waits_is_found_by_a_failed_capture():
    fast = train(lambda net, h: h + scaled_by_count(h.detach()) / 48, prepare_target("cuda", None))
    assert_replayed(fast)
    assert any("scaled_by_count" in str(kind) for kind in breaks.FOUND_TO_WAIT)
