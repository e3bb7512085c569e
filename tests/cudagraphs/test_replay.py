"""Whatever the step does with a region, the results are eager's."""

import copy
import dataclasses
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_fastpath.core.allocation import lasting
from lightning_fastpath.cudagraphs import capture, gradients
from lightning_fastpath.runtime import policy
from tests import simulated_graphs
from tests.training import (
    CPU,
    Block,
    ConvNet,
    Target,
    Task,
    batches,
    compare,
    prepare_target,
    take_any_device_for_a_gpu,
)

both_backends = pytest.mark.parametrize("options", [{"backend": "eager"}, {"backend": "aot_eager"}], ids=str)


ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-staged")]


@pytest.fixture(params=["cpu", "simulated", "simulated-staged", *ON_A_GPU])
def target(request, monkeypatch):
    return prepare_target(request.param, monkeypatch)


def noisy_net():
    return nn.Sequential(nn.Flatten(), nn.Linear(108, 16), nn.BatchNorm1d(16), nn.Dropout(0.4), nn.Linear(16, 2))


@both_backends
def test_gradients_accumulate(target, options):
    compare(Task, target, options, data=batches([4] * 10), accumulate_grad_batches=3).assert_fast(target)


@both_backends
def test_dropout_and_running_statistics_follow_eager(target, options):
    compare(lambda: Task(noisy_net()), target, options, 2e-4).assert_fast(target)


@pytest.mark.parametrize("calls", [2, 6])
def test_a_region_can_be_called_again_before_its_backward_pass(target, calls, monkeypatch):
    monkeypatch.setattr(policy, "MAX_PENDING_CALLS", 4)

    class ManyViews(Task):
        def loss(self, x, y):
            return sum(F.mse_loss(self.net(x + view / 10), y) for view in range(calls)) / calls

    fast = compare(ManyViews, target)
    fast.assert_fast(target)
    assert fast.region()["fast_calls"] >= 6 * min(calls, policy.MAX_PENDING_CALLS)


def test_a_region_can_be_fed_its_own_output(target):
    class Recurrent(Task):
        def loss(self, x, y):
            return self.net(self.net(x)).square().mean()

    compare(lambda: Recurrent(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), nn.Conv2d(3, 3, 1))), target).assert_fast(
        target
    )


def test_inputs_and_outputs_of_mixed_kinds_keep_their_places_when_copied_together(target):
    class Many(nn.Linear):
        def forward(self, x, *others):
            return super().forward(x), *(each + each for each in reversed(others))

    class Mixed(Task):
        def loss(self, x, y):
            x = x.flatten(1)
            others = [x[:, :1].expand(-1, 3), (9 * x).long(), x.T, x > 0, -x, y.double(), (9 * y).long(), y > 0]
            output, *doubled = self.net(x, *others)
            torch.testing.assert_close(doubled[::-1], [each + each for each in others], rtol=0, atol=0)
            return output.square().mean()

    compare(lambda: Mixed(Many(108, 2)), target, {"backend": "eager"}).assert_fast(target)


KEEPING = {
    "itself": lambda tensor: tensor,
    "a view": lambda tensor: tensor[0],
    "its data": lambda tensor: tensor.data,
    "saved by autograd": lambda tensor: torch.ones_like(tensor, requires_grad=True) * tensor,
}


@pytest.mark.parametrize("kind", KEEPING)
def test_outputs_and_gradients_that_the_user_keeps_are_not_overwritten(target, kind):
    def values(kept):
        return kept.grad_fn._saved_other if kept.grad_fn else kept

    class Hoarding(Task):
        def on_train_start(self):
            self.kept = []

        def keep(self, tensor):
            kept = KEEPING[kind](tensor)
            self.kept.append((kept, values(kept).clone()))

        def loss(self, x, y):
            output = self.net(x).mul_(2)
            self.keep(output.detach())
            return F.mse_loss(output, y)

        def on_after_backward(self):
            self.keep(self.net.head.weight.grad)

    fast = compare(Hoarding, target)
    fast.assert_fast(target)
    assert all(torch.equal(values(kept).cpu(), copied.cpu()) for kept, copied in fast.model.kept)


def test_gradients_that_nobody_keeps_are_reused_unless_their_memory_was_replaced(target, kernel_device, monkeypatch):
    if target.accelerator == kernel_device:  # through the kernel, whose copies are views of one buffer
        take_any_device_for_a_gpu(monkeypatch, gradients)

    class Replacing(Task):
        def on_after_backward(self):
            gradient = self.net.head.weight.grad
            self.reused = [*getattr(self, "reused", []), hasattr(gradient, "seen")]
            gradient.seen = True
            if self.global_step == 5:
                gradient.data = gradient * 2

    fast = compare(Replacing, target)
    assert fast.model.reused == [False] * 3 + [target.graphs] * 3 + [False, target.graphs]


def test_the_graphs_of_all_sizes_keep_one_set_of_gradients(target):
    class Marking(Task):
        def on_after_backward(self):
            gradient = self.net.head.weight.grad
            self.first_steps = [*getattr(self, "first_steps", []), vars(gradient).setdefault("step", self.global_step)]

    fast = compare(Marking, target, data=batches((2, 3, 4, 5, 6, 7) * 10))
    fast.assert_fast(target)
    assert len(set(fast.model.first_steps[-12:])) == (1 if target.graphs else 12)


def test_a_weight_that_the_loss_also_reads_gets_both_gradients(target):
    class Decaying(Task):
        def loss(self, x, y):
            return self.net.head.weight.square().sum() + super().loss(x, y) + self.net.stem.weight.square().sum()

    compare(Decaying, target).assert_fast(target)


@pytest.mark.parametrize("asking", ["grad", "inputs"])
def test_a_backward_pass_for_some_weights_leaves_the_others_without_gradient(target, asking):
    class Partial(Task):
        def backward(self, loss):
            weight = self.net.head.weight
            if asking == "grad":
                (weight.grad,) = torch.autograd.grad(loss, weight)
            else:
                loss.backward(inputs=[weight])

    compare(Partial, target).assert_fast(target)


@dataclasses.dataclass
class Heads:
    main: torch.distributions.Normal
    extra: dict


class TwoHeads(ConvNet):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(8, 2)
        del self.blocks[1]  # so that it is compiled whole

    def forward(self, x):
        pooled = self.features(x).mean((2, 3))
        main = torch.distributions.Normal(self.head(pooled), torch.ones_like(pooled[:, :2]), validate_args=False)
        return Heads(main, {"other": self.other(pooled), "class": pooled.argmax(1)})


@pytest.mark.parametrize("options", [{}, {"backend": "aot_eager"}, {"backend": "aot_eager", "verify": False}], ids=str)
@pytest.mark.parametrize("other_in_steps", [(), (6, 7), range(6)], ids=str)
def test_an_output_gives_gradients_only_in_the_steps_that_use_it(target, other_in_steps, options):
    class Choosy(Task):
        def loss(self, x, y):
            heads = self.net(x)
            loss = -heads.main.log_prob(y).mean()
            return loss + heads.extra["other"].square().mean() if self.global_step in other_in_steps else loss

    compare(lambda: Choosy(TwoHeads()), target, options).assert_fast(target)  # weight decay would show a zero gradient


class Penalised(Task):
    penalty_steps = range(100)

    def loss(self, x, y):
        x = x.clone().requires_grad_()
        output = self.net(x)
        loss = F.mse_loss(output, y)
        if self.global_step in self.penalty_steps:
            loss = loss + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()
        return loss


def test_a_gradient_penalty_in_every_step_leaves_the_region_untouched(target):
    assert "several backward passes" in compare(Penalised, target, warns=1).region()["reason"]


@both_backends
def test_a_gradient_penalty_that_comes_late_is_recomputed(target, options):
    class Late(Penalised):
        penalty_steps = (5,)

    fast = compare(lambda: Late(noisy_net()), target, options, 2e-4)
    fast.assert_fast(target)
    assert "twice" in fast.skipped("some backward passes")


@both_backends
def test_a_second_backward_pass_that_comes_late_is_recomputed(target, options):
    class Retaining(Task):
        def loss(self, x, y):
            loss = super().loss(x, y)
            if self.global_step == 5:
                (self.seen,) = torch.autograd.grad(loss, self.net[1].weight, retain_graph=True)
            return loss

    compare(lambda: Retaining(noisy_net()), target, options, 2e-4).assert_fast(target)


@both_backends
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_with_dropout_inside_a_region(target, options, reentrant):
    class Dropping(Block):
        def forward(self, x):
            return F.dropout(super().forward(x), 0.2)

    class Checkpointed(ConvNet):
        def features(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    fast = compare(lambda: Task(Checkpointed(Dropping)), target, {**options, "verify": reentrant})
    fast.assert_fast(target)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_that_is_checkpointed_twice_gets_both_gradients(target, reentrant):
    class Twice(ConvNet):
        def features(self, x):
            x = self.stem(x)
            for block in (*self.blocks, self.blocks[0]):
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    compare(lambda: Task(Twice()), target).assert_fast(target)


def test_a_region_inside_an_activation_checkpoint_is_left_to_eager():
    class Outside(Task):
        def loss(self, x, y):
            return F.mse_loss(checkpoint(self.net, x, use_reentrant=False), y)

    assert "activation checkpoint" in compare(Outside).region()["reason"]


def test_a_short_last_batch_runs_in_eager(target):
    fast = compare(Task, target, data=batches([4] * 6 + [3]))
    fast.assert_fast(target)
    assert fast.region()["fast_calls"] == 4 and "too rare" in fast.skipped("some calls")


@pytest.mark.parametrize(("spare", "captures"), [(1 << 40, 1), (0, 2)])
def test_graphs_give_way_to_an_eager_batch_only_when_memory_is_short(monkeypatch, spare, captures):
    simulated_graphs.install(monkeypatch)
    pools, reserved = [], itertools.count()
    monkeypatch.setattr(capture, "new_pool", lambda: pools.append(1))
    monkeypatch.setattr(capture, "make_space", lambda device: next(reserved))
    monkeypatch.setattr(capture, "spare_bytes", lambda device: spare)
    fast = compare(Task, data=batches([4, 4, 4, 4, 3, 4, 4]))
    assert (len(pools), fast.region()["graph_replays"]) == (captures, 4)


def test_ever_changing_sizes_are_compiled_once_and_not_captured(device):
    graphs_compiled = []

    def backend(graph, example_inputs):
        graphs_compiled.append(graph)
        return graph.forward

    fast = compare(Task, Target(device), {"backend": backend}, data=batches(range(16, 56)))
    fast.assert_fast(CPU)
    assert len(graphs_compiled) == 1 and fast.region()["fast_calls"] == 35


def test_copies_made_inside_a_step_run_their_own_weights(target):
    class Copying(Task):
        def loss(self, x, y):
            file = io.BytesIO()
            torch.save(self.net, file)
            assert b"fastpath" not in file.getvalue()
            for twin in (copy.deepcopy(self.net), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
                nn.init.zeros_(twin.head.weight), nn.init.ones_(twin.head.bias)
                assert twin(x).eq(1).all()
            return super().loss(x, y)

    compare(Copying, target).assert_fast(target)


def test_a_gan_with_manual_optimization(target):
    class Gan(Task):
        def __init__(self):
            super().__init__()
            self.generator = nn.Sequential(nn.Linear(2, 108), nn.Tanh(), nn.Unflatten(1, (3, 6, 6)), nn.Conv2d(3, 3, 1))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            real, noise = batch
            for optimizer, turn in zip(self.optimizers(), ("critic", "generator"), strict=True):
                self.toggle_optimizer(optimizer)
                score = self.net(self.generator(noise))
                loss = F.softplus(-score if turn == "generator" else score - self.net(real)).mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                self.untoggle_optimizer(optimizer)
                self.losses.append(loss.detach())

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.net, self.generator)]

    fast = compare(Gan, target)
    fast.assert_fast(target), fast.assert_fast(target, "generator")
    assert (fast.region()["fast_calls"], fast.region("generator")["fast_calls"]) == (18, 12)


@pytest.mark.gpu
def test_a_steady_step_does_not_wait_for_the_device_and_teardown_frees_the_graphs():
    from tests.training import Scalars

    class Strict(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if 3 <= batch_idx < 7 else "default")

    target, on_device = Target("cuda", graphs=True), [[(x.cuda(), y.cuda()) for x, y in batches()]]
    data = torch.utils.data.DataLoader(on_device[0], batch_size=None)
    pools = lambda: {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}  # noqa: E731
    before = pools() | {(0, 0)}
    fast = compare(Strict, target, data=data, logger=Scalars())
    fast.assert_fast(target)
    torch.cuda.empty_cache()
    assert pools() <= before


@pytest.mark.gpu
def test_cudnns_search_for_algorithms_does_not_cost_the_graph(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # the Trainer does not put it back
    target = Target("cuda", graphs=True)
    compare(Task, target, {"strict": True}, 1e-4, data=batches(side=13), benchmark=True).assert_fast(target)


@pytest.mark.gpu
def test_a_lasting_tensor_does_not_hold_on_to_the_memory_of_freed_ones():
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 30, dtype=torch.uint8, device=device)
    with lasting(device):
        kept = torch.ones(1 << 27, dtype=torch.uint8, device=device)
    torch.cuda.empty_cache()
    assert kept.all() and torch.cuda.memory_reserved() - before < 1 << 29
