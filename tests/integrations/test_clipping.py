"""Unscaling and clipping inside the optimizer's kernel. On a CPU that runs in Triton's interpreter."""

from functools import partial, wraps

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import SGD, Adam, AdamW

from lightning_fastpath import FastPath
from lightning_fastpath.kernels import optimizer as kernel
from lightning_fastpath.optim import group_guard
from tests.optim.test_fused import Scheduled
from tests.training import QUIET, Target, assert_same_weights, batches, compare, take_any_device_for_a_gpu

OPTIMIZERS = {
    "adam": partial(Adam, amsgrad=True, weight_decay=0.1),
    "adamw": partial(AdamW, weight_decay=0.5, maximize=True),
    "sgd": partial(SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "damped sgd": partial(SGD, momentum=0.9, dampening=0.3),
}


@pytest.fixture
def target(kernel_device, monkeypatch):
    take_any_device_for_a_gpu(monkeypatch, group_guard)
    return Target(kernel_device)


class Grouped(Scheduled):
    def __init__(self, optimizer):
        def grouped(parameters):
            first, *rest = parameters
            return optimizer([{"params": rest}, {"params": [first], "weight_decay": 0.0}])

        super().__init__(grouped)


@pytest.mark.parametrize(("algorithm", "limit"), [("norm", 0.05), ("norm", 100), ("value", 0.02)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_clipping_is_folded_and_gives_lightnings_weights(target, name, algorithm, limit):
    clip = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    fast = compare(partial(Grouped, OPTIMIZERS[name]), target, **clip)
    assert fast.rewrites["folded_clipping"] == 1


def test_where_triton_cannot_build_its_launcher_torch_clips_and_updates(target, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernel.Group, "_update", no_compiler)
    monkeypatch.setattr(group_guard, "fault_on", kernel.fault_on.__wrapped__)
    fast = compare(Scheduled, target, gradient_clip_val=0.05)
    assert fast.rewrites["fused_optimizer"] == 1 and "folded_clipping" not in fast.rewrites
    assert "C compiler" in fast.skipped("our optimizer kernel")


def note_norm(task, *_):
    task.losses.append(sum(each.grad.norm() for each in task.parameters() if each.grad is not None) + task.losses[-1])


def clip_then_note(task, optimizer, gradient_clip_val, gradient_clip_algorithm):
    task.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
    note_norm(task)


def hook_the_optimizer(task):
    task.trainer.optimizers[0].register_step_post_hook(lambda *_: note_norm(task))


def size_of(weight):
    return 0 if weight.grad is None else weight.grad.norm()


def note_in_the_next_step(task, x, y):
    return Scheduled.loss(task, x, y) + size_of(task.net[0].weight)


def wrap_the_step(task):
    optimizer = task.trainer.optimizers[0]
    step = optimizer.step
    optimizer.step = wraps(step)(lambda *args, **kwargs: (step(*args, **kwargs), note_norm(task))[0])


READERS = {
    "on_before_optimizer_step": (note_norm, True),
    "on_train_batch_end": (lambda task, *_: note_norm(task), True),
    "on_before_zero_grad": (lambda task, _: note_norm(task), True),
    "loss": (note_in_the_next_step, True),
    "configure_gradient_clipping": (clip_then_note, False),
    "on_train_start": (hook_the_optimizer, False),
    "on_fit_start": (lambda task: setattr(task, "on_train_start", partial(wrap_the_step, task)), False),
}


@pytest.mark.parametrize("hook", READERS)
def test_a_hook_that_reads_gradients_sees_what_it_always_saw(target, hook):
    method, folds = READERS[hook]
    fast = compare(type("Reading", (Scheduled,), {hook: method}), target, gradient_clip_val=0.05)
    assert ("folded_clipping" in fast.rewrites) == folds


def under_a_scaler(make_model, target, *plugins, **arguments):
    torch.manual_seed(0)
    scaler = torch.amp.GradScaler(target.accelerator, init_scale=1000.0, growth_interval=3)
    precision = MixedPrecision("16-mixed", target.accelerator, scaler)
    trainer = L.Trainer(
        **QUIET, accelerator=target.accelerator, max_epochs=1, plugins=[precision, *plugins], **arguments
    )
    trainer.fit(model := make_model(), batches())
    return model, trainer.optimizers[0].state_dict()["state"], scaler.state_dict()


@pytest.mark.parametrize(("algorithm", "limit"), [("norm", None), ("norm", 0.05), ("value", 0.02)])
@pytest.mark.parametrize("kernel_unscales", [True, False])
@pytest.mark.parametrize("name", ["adam", "damped sgd"])
def test_a_step_with_an_inf_or_nan_changes_only_the_gradients_whether_or_not_the_kernel_gets_the_scale(
    target, name, kernel_unscales, algorithm, limit
):
    class Overflowing(Scheduled):
        def on_after_backward(self):
            if bad := {0: "inf", 4: "nan", 6: "-inf"}.get(self.trainer.fit_loop.batch_idx):
                self.net[0].bias.grad[0] = float(bad)

        def on_train_batch_start(self, batch, batch_idx):
            state = self.trainer.optimizers[0].state.values()
            now = [each.clone() for each in (*self.parameters(), *(value for own in state for value in own.values()))]
            if batch_idx in (1, 5, 7):
                assert len(now) == len(self.before) and all(map(torch.equal, now, self.before))
            self.before = now
            self.losses += [each.grad.clone() for each in self.parameters() if batch_idx]

    if not kernel_unscales:
        Overflowing.on_before_optimizer_step = lambda task, _: None
    make, fastpath = partial(Overflowing, OPTIMIZERS[name]), FastPath(regions=[])
    clip = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    model, state, scaler = under_a_scaler(make, target, fastpath, **clip)
    plain, plain_state, plain_scaler = under_a_scaler(make, target, **clip)
    assert "folded_clipping" in [rewrite.name for rewrite in fastpath.report().rewrites]
    assert_same_weights(model, plain, 1e-4)
    torch.testing.assert_close(state, plain_state, rtol=1e-2, atol=1e-4)
    torch.testing.assert_close(model.losses, plain.losses, rtol=1e-2, atol=1e-3, equal_nan=True)
    assert scaler == plain_scaler


@pytest.mark.gpu
def test_a_steady_step_under_a_scaler_does_not_wait_for_the_device():
    class Strict(Scheduled):
        def on_train_batch_start(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx == 6 else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    fastpath = FastPath(backend="eager")
    under_a_scaler(Strict, Target("cuda"), fastpath, gradient_clip_val=0.05)
    assert fastpath.report().regions[0].graph_replays == 6
