"""What leaves a run, and what a run leaves behind."""

import copy
import gc
import subprocess
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from safetensors.torch import load, save
from torch import nn

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import capture
from tests.training import ConvNet, Task, assert_same_weights, batches, compare, fit

OPTIONS = {"backend": "aot_eager", "channels_last": True}
GRAPHS_OF_A_CALL = 4  # forward, backward, and two that only allocate their buffers
LOADER = """
import sys, torch
from torch import nn
sys.modules["lightning_fastpath"] = None
net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 2, 4), nn.Flatten())
saved = torch.load("last.ckpt", map_location="cpu", weights_only=True)
nn.ModuleDict({"net": net}).load_state_dict(saved["state_dict"], strict=True)
torch.optim.Adam(net.parameters()).load_state_dict(saved["optimizer_states"][0])
whole = torch.load("net.pt", map_location="cpu", weights_only=False)
x = torch.randn(1, 3, 6, 6)
assert torch.equal(whole(x), net(x))
"""


def test_a_checkpoint_and_a_pickled_model_load_where_the_package_is_missing(target):
    class Saving(Task):
        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint("last.ckpt")
            torch.save(self.net, "net.pt")
            torch.testing.assert_close(load(save(self.state_dict())), dict(self.state_dict()), check_device=False)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 2, 4), nn.Flatten())
    fast = fit(lambda: Saving(net), FastPath(**OPTIONS), target)
    fast.assert_fast(target)
    assert fast.rewrites["channels_last"] == 2 and fast.rewrites["fused_optimizer"] == 1
    run = subprocess.run([sys.executable, "-c", LOADER], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


class Copied(Task):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 5:
            self.losses = [loss.detach() for loss in self.losses]
            torch.save(self, "whole.pt")
            for twin in (copy.deepcopy(self), torch.load("whole.pt", weights_only=False)):
                nn.init.zeros_(twin.net.head.weight), nn.init.ones_(twin.net.head.bias)
                assert twin.net(batch[0]).eq(1).all()


def test_the_whole_lightning_module_can_be_copied_and_pickled_in_mid_run(target):
    compare(Copied, target, OPTIONS).assert_fast(target)


@pytest.mark.parametrize("kind", ["teacher", "by name", "swapped in"])
def test_an_average_of_the_weights_follows_eagers(target, kind):
    class Averaging(Task):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def loss(self, x, y):
            return super().loss(x, y + self.teacher(x))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if kind == "teacher" and batch_idx == 3:
                self.teacher = copy.deepcopy(self.net).requires_grad_(False)
            average = dict(self.teacher.named_parameters())
            for name, weight in self.net.named_parameters():
                average[name].data.lerp_(weight.data, 0.5)
                if kind == "swapped in" and batch_idx in (3, 4):
                    weight.data, average[name].data = average[name].data, weight.data

    fast = compare(Averaging, target, OPTIONS, 3e-2, precision="bf16-mixed", data=batches([4] * 12))
    fast.assert_fast(target), fast.assert_fast(target, "teacher")
    assert fast.region("teacher")["fast_calls"] >= 6


class Interrupt(Callback):
    def __init__(self, hook):
        setattr(self, hook, self.interrupt)

    def interrupt(self, trainer, *_):
        if trainer.global_step == 4:
            raise KeyboardInterrupt


@pytest.fixture
def live_graphs(target, monkeypatch):
    made, recording = [], capture.recording

    @contextmanager
    def noting(*args):
        with recording(*args) as recorder:
            yield recorder
            made.extend(map(weakref.ref, recorder.graphs))

    monkeypatch.setattr(capture, "recording", noting)
    return lambda: (gc.collect(), len(made), sum(graph() is not None for graph in made))[1:]


@pytest.mark.parametrize("moment", ["on_before_backward", "on_after_backward", "on_train_batch_end", "verification"])
def test_ctrl_c_leaves_a_plain_model_that_trains_on_and_no_graph(target, live_graphs, moment, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave this process deaf to Ctrl-C

    def interrupting(graph, example_inputs):
        def run(*args):
            raise KeyboardInterrupt

        return run

    def interrupted(fastpath, hook):
        torch.manual_seed(0)
        model = Task()
        with pytest.raises(SystemExit) as kept:  # as a notebook keeps it, with every frame
            fit(lambda: model, fastpath, target, callbacks=lambda: [Interrupt(hook)])
        return model, kept

    if moment == "verification":
        model, _traceback = interrupted(FastPath(backend=interrupting, channels_last=True), "on_train_batch_end")
        plain = fit(Task, None, target, max_steps=2).model
    else:
        model, _traceback = interrupted(FastPath(**OPTIONS), moment)
        plain, _ = interrupted(None, moment)
        assert live_graphs() == (GRAPHS_OF_A_CALL * target.graphs, 0)
    assert_same_weights(model.cpu(), plain.cpu())
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]
    assert [set(vars(module)) for module in model.net.modules()] == [set(vars(each)) for each in plain.net.modules()]
    assert model.trainer.optimizers[0].param_groups[0]["fused"] is None
    fit(lambda: model, FastPath(**OPTIONS), target).assert_fast(target)
    assert_same_weights(model, fit(lambda: plain, None, target).model)


def test_a_loss_that_outlives_the_run_can_still_be_differentiated(target, live_graphs):
    class Keeping(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx == 7:
                self.kept = self.loss(*batch)
                return None
            return super().training_step(batch, batch_idx)

        def on_train_end(self):
            self.zero_grad()
            self.kept.backward()
            self.losses.append(self.net.stem.weight.grad.cpu())

    compare(Keeping, target, OPTIONS).assert_fast(target)
    assert live_graphs() == (GRAPHS_OF_A_CALL * target.graphs, 0)


@pytest.mark.parametrize("first_is_fast", [True, False])
def test_a_run_with_dropout_and_a_schedule_resumes_either_way_as_a_plain_one_does(target, first_is_fast):
    class Scheduled(Task):
        def __init__(self):
            super().__init__(nn.Sequential(ConvNet(), nn.Dropout(0.2), nn.Linear(2, 2)))

        def on_train_batch_start(self, batch, batch_idx):
            torch.manual_seed(self.global_step)  # Lightning does not save the random state

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), eps=1e-4)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=17)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    first, second = (FastPath(**OPTIONS), None) if first_is_fast else (None, FastPath(**OPTIONS))
    saving = {"callbacks": lambda: [ModelCheckpoint(".", "half")], "enable_checkpointing": True}
    runs = [fit(Scheduled, first, target, **saving), fit(Scheduled, second, target, None, "half.ckpt", max_epochs=2)]
    runs[not first_is_fast].assert_fast(target)
    assert_same_weights(runs[1].model, fit(Scheduled, None, target, max_epochs=2).model, 1e-4)
