"""What the user's code can see of a fused update is what it sees of eager's."""

import importlib.util
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from lightning_fastpath import FastPath
from lightning_fastpath.optim import group_guard
from tests.optim import simulated_apex
from tests.training import Target, Task, batches, compare, fit, take_any_device_for_a_gpu

OPTIMIZERS = {
    "adam": partial(Adam, lr=0.01, eps=1e-3, weight_decay=0.1),
    "maximizing adamw": partial(AdamW, lr=0.01, eps=1e-3, maximize=True),
    "nesterov": partial(SGD, lr=0.05, momentum=0.9, nesterov=True),
    "foreach nesterov": partial(SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True),  # it adds to .grad
    "decaying nesterov": partial(SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True, weight_decay=0.1),
}


@pytest.fixture(params=["auto", "torch", "apex"])
def choice(request, kernel_device, monkeypatch):
    """Each kernel, as (target, options)."""
    take_any_device_for_a_gpu(monkeypatch, group_guard)
    if request.param == "apex" and kernel_device == "cpu":
        simulated_apex.install(monkeypatch)
    elif request.param == "apex" and not importlib.util.find_spec("amp_C"):
        pytest.skip("needs APEX")
    return Target(kernel_device), {"optimizer": request.param, "regions": []}


class Small(Task):
    def __init__(self, optimizer=OPTIMIZERS["adam"]):
        super().__init__(nn.Sequential(nn.Flatten(), nn.Linear(108, 2), nn.Tanh(), nn.Linear(2, 2), nn.Linear(2, 2)))
        self.make_optimizer, self.seen = optimizer, []

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def compare_fused(make_model, choice, **arguments):
    fast = compare(make_model, *choice, data=batches((4,) * 5), **arguments)
    assert fast.rewrites["fused_optimizer"] == 1
    assert ("fused_optimizer_apex" in fast.rewrites) == (choice[1]["optimizer"] == "apex")
    return fast


@pytest.mark.parametrize(("algorithm", "limit"), [("norm", None), ("norm", 0.05), ("value", 0.02)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_grad_holds_what_eager_leaves_in_it(choice, name, algorithm, limit):
    class Partial(Small):
        def __init__(self):
            super().__init__(OPTIMIZERS[name])
            self.spare = nn.Parameter(torch.ones(2))
            self.net[1].bias.requires_grad_(False)

        def loss(self, x, y):
            self.losses += gradients_of(self)
            return super().loss(x, y)

    if "maximizing" in name and choice[1]["optimizer"] == "apex":
        pytest.skip("APEX does not maximize")
    fast = compare_fused(Partial, choice, gradient_clip_val=limit, gradient_clip_algorithm=algorithm)
    assert len(fast.model.losses) == 5 + 4 * 5
    assert ("folded_clipping" in fast.rewrites) == bool(limit and choice[1]["optimizer"] == "auto")


def gradients_of(module):
    return [each.grad.clone() for each in module.parameters() if each.grad is not None]


@pytest.mark.parametrize("name", ["adam", "nesterov"])
def test_an_update_bumps_the_version_of_all_that_it_writes(choice, name):
    class Watching(Small):
        def written(self):
            weight = self.net[1].weight
            state = self.trainer.optimizers[0].state.get(weight, {})
            return [weight, weight.grad, *(value for key, value in state.items() if key != "step")]

        def on_after_backward(self):
            self.pending = [(self.probe * each).sum() for each in self.written()]

        def on_train_batch_end(self, *_):
            for each in self.pending:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    torch.autograd.grad(each, self.probe)
            self.seen.append(len(self.pending))

        def on_train_start(self):
            self.probe = torch.ones((), device=self.device, requires_grad=True)

    optimizer = partial(OPTIMIZERS[name], foreach=False)  # on a GPU, eager's foreach Adam leaves a version as it is
    fast = compare_fused(partial(Watching, optimizer), choice, gradient_clip_val=0.05)
    first, *later = fast.model.seen
    assert later == [first + (2 if name == "adam" else 1)] * 4


def test_bumped_versions_cost_a_region_nothing(target):
    fast = compare(Small, target)
    fast.assert_fast(target)
    assert fast.region()["fast_calls"] == 6 and fast.model.net[1].weight._version >= 8


@pytest.mark.parametrize("tie", ["listed twice", "same memory", "overlapping", "later"])
def test_a_weight_that_is_listed_twice_is_updated_twice(choice, tie):
    class Tied(Small):
        def configure_optimizers(self):
            # On a GPU, torch's default kernels race on it too.
            weights = [*self.parameters(), *([self.net[3].weight] if tie == "listed twice" else [])]
            return OPTIMIZERS["adam"](weights, foreach=False)

        def on_train_batch_start(self, batch, batch_idx):
            if tie != "listed twice" and batch_idx == (3 if tie == "later" else 0):
                memory = self.net[3].weight.data
                self.net[4].bias.data = memory[1] if tie == "overlapping" else self.net[3].bias.data

    fast = compare(Tied, *choice, data=batches((4,) * 5), gradient_clip_val=0.05)
    assert "twice" in fast.skipped("fused_optimizer for some updates" if tie == "later" else "fused_optimizer")


def test_a_gradient_that_two_weights_share_is_clipped_twice(choice):
    class Sharing(Small):
        def configure_optimizers(self):
            first, *rest = reversed(list(self.parameters()))
            return OPTIMIZERS["adam"]([{"params": [first]}, {"params": rest}])

        def on_after_backward(self):
            if self.global_step == 3:
                self.net[3].bias.grad = self.net[4].bias.grad

        def on_train_batch_end(self, *_):
            self.losses += gradients_of(self)

    if choice[0].accelerator == "cuda":
        pytest.skip("torch's own clipping races on it")
    fast = compare_fused(Sharing, choice, gradient_clip_val=0.05)
    assert ("folded_clipping" in fast.rewrites) == (choice[1]["optimizer"] == "auto")


def test_hooks_see_the_users_own_groups_and_state(choice):
    class Hooked(Small):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_pre_hook(self.note)
            optimizer.register_step_post_hook(self.note)
            optimizer.register_state_dict_post_hook(lambda _, saved: self.seen.append(repr(saved["state"][0]["step"])))
            return optimizer

        def note(self, optimizer, args, kwargs):
            self.seen.append([{**group, "params": len(group["params"])} for group in optimizer.param_groups])
            self.seen.append([(list(state), float(state["step"])) for state in optimizer.state.values()])

        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].state_dict()

    assert compare_fused(Hooked, choice).model.seen == fit(Hooked, None, choice[0], batches((4,) * 5)).model.seen


class Manual(Small):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.update(optimizer)


def test_a_later_pre_hook_may_replace_the_gradients(choice):
    class Replacing(Manual):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_pre_hook(self.negate)

        def negate(self, *_):
            self.seen.append(self.net[1].weight.grad)
            self.net[1].weight.grad = -self.seen[-1]

        def update(self, optimizer):
            optimizer.step()

    compare_fused(Replacing, choice)


def test_a_step_that_the_user_compiles_still_updates():
    class Compiling(Manual):
        update = staticmethod(torch.compile(lambda optimizer: optimizer.step(), backend="eager"))

        def configure_optimizers(self):
            return SGD(self.net[1].parameters(), lr=0.05)

    fast = fit(Compiling, FastPath(regions=[]))
    torch.testing.assert_close(fast.model.losses, fit(Compiling).model.losses)


def test_counters_have_the_default_dtype_after_the_run():
    torch.set_default_dtype(torch.float64)
    try:
        fast = compare(Small, options={"regions": []}, precision="64-true")
    finally:
        torch.set_default_dtype(torch.float32)
    assert fast.rewrites["fused_optimizer"] == 1
    assert {state["step"].dtype for state in fast.trainer.optimizers[0].state.values()} == {torch.float64}
