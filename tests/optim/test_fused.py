from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim import SGD, Adam, AdamW

from lightning_fastpath import FastPath
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.kernels.optimizer import Group
from tests.training import Target, Task, assert_same_weights, compare, fit

OPTIMIZERS = {
    "adam": partial(Adam, lr=1e-2, amsgrad=True, weight_decay=0.1),
    "adamw": partial(AdamW, lr=1e-2),
    "sgd": partial(SGD, lr=1e-2, momentum=0.9, nesterov=True),
}


class Scheduled(Task):
    def __init__(self, optimizer=OPTIMIZERS["adamw"]):
        super().__init__(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 4), nn.Flatten()))
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=17)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []
    for name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"):
        kernel = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, kernel=kernel, **k: (calls.append(1), kernel(*a, **k))[1])
    update = Group.update
    monkeypatch.setattr(Group, "update", lambda *args: (calls.append(1), update(*args)))
    return calls


@pytest.mark.parametrize("clipping", ["norm", "value"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_steps_keep_clipping_and_the_schedule(device, name, clipping, fused_calls):
    clip = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": clipping}
    fast = compare(partial(Scheduled, OPTIMIZERS[name]), Target(device), {"optimizer": "torch"}, **clip)
    assert len(fused_calls) == 8 and fast.rewrites["fused_optimizer"] == 1
    assert fast.trainer.optimizers[0].param_groups[0]["fused"] is None


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("choice", ["auto", "torch"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_mixed_precision_keeps_clipping_and_a_scaler_skips_an_overflow(name, choice, precision, fused_calls):
    class Overflowing(Scheduled):
        def on_after_backward(self):
            if len(self.losses) in (1, 5) and precision == "16-mixed":
                self.net[0].bias.grad[0] = float("inf")

    arguments = {"precision": precision, "gradient_clip_val": 0.5, "tolerance": 5e-3}
    compare(partial(Overflowing, OPTIMIZERS[name]), Target("cuda"), {"optimizer": choice}, **arguments)
    assert fused_calls


def test_momentum_sgd_takes_a_late_first_gradient_and_a_new_group(device, fused_calls):
    class Late(Task):
        def __init__(self):
            super().__init__()
            self.late, self.added = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

        def loss(self, x, y):
            return super().loss(x, y) * ((self.late * self.added).sum() if self.global_step >= 3 else 1)

        def configure_optimizers(self):
            return SGD([*self.net.parameters(), self.late], lr=0.05, momentum=0.9)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                self.trainer.optimizers[0].add_param_group({"params": [self.added]})

    fast = compare(Late, Target(device))
    assert len(fused_calls) == 7 + 3
    assert "first gradient" in fast.skipped("fused_optimizer for some updates")


@pytest.mark.parametrize("fast_first", [True, False])
def test_a_checkpoint_resumes_either_way_to_the_weights_of_an_unbroken_run(device, fast_first):
    target, plugins = Target(device), [FastPath(backend="eager", channels_last=True), None]
    first, second = plugins if fast_first else reversed(plugins)
    fit(Scheduled, first, target, callbacks=lambda: [ModelCheckpoint(".", "half")], enable_checkpointing=True)
    saved = torch.load("half.ckpt", weights_only=True)["optimizer_states"][0]
    assert saved["param_groups"][0]["fused"] is None and all(state["step"].is_cpu for state in saved["state"].values())
    resumed = fit(Scheduled, second, target, ckpt_path="half.ckpt", max_epochs=2)
    assert_same_weights(resumed.model, fit(Scheduled, None, target, max_epochs=2).model)
    assert plugins[0].report().regions[0].status == "active"


def test_moments_in_another_layout_are_not_given_to_the_kernel(device, fused_calls):
    class Relaid(Scheduled):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                state = self.trainer.optimizers[0].state[self.net[0].weight]
                state["exp_avg"] = state["exp_avg"].contiguous(memory_format=torch.channels_last)

    compare(Relaid, Target(device))
    assert len(fused_calls) == 2


def test_another_optimizer_is_reported_under_auto_and_refused_by_name():
    rmsprop = partial(Scheduled, torch.optim.RMSprop)
    assert "RMSprop" in compare(rmsprop).skipped("fused_optimizer")
    with pytest.raises(ConfigError, match="RMSprop"):
        fit(rmsprop, FastPath(optimizer="torch"))
