"""Lightning's own callbacks, flags and tools."""

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_fastpath import FastPath
from tests.training import QUIET, Block, ConvNet, Scalars, Task, assert_same_weights, batches, compare, fit


class NormedBlock(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        return (
            super().forward(x)
            * nn.functional.dropout(torch.ones_like(x[:, :, 0, 0]), 0.2, self.training)[..., None, None]
        )


class Validated(Task):
    def __init__(self):
        super().__init__(ConvNet(NormedBlock))
        self.example_input_array = torch.ones(2, 3, 6, 6)
        self.error = torchmetrics.MeanSquaredError()

    @property
    def backbone(self):
        return self.net.blocks

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        self.log("train", loss := super().training_step(batch, batch_idx), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.error(self(batch[0]), batch[1])
        self.log("error", self.error)

    def val_dataloader(self):
        return batches([5, 5], side=9)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05, momentum=0.9)


CALLBACKS = {
    "stochastic weight averaging": lambda: builtin.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None),
    "weight averaging": lambda: builtin.WeightAveraging(use_buffers=False),
    "accumulation schedule": lambda: builtin.GradientAccumulationScheduler({1: 2}),
    "finetuning": lambda: builtin.BackboneFinetuning(1),
    "early stopping": lambda: builtin.EarlyStopping("error", min_delta=10, patience=1),
    "checkpoints": lambda: builtin.ModelCheckpoint(monitor="error"),
    "summary": lambda: builtin.ModelSummary(-1),
    "progress bar": lambda: builtin.TQDMProgressBar(),
    "learning rate monitor": lambda: builtin.LearningRateMonitor("step", log_momentum=True),
    "device statistics": lambda: builtin.DeviceStatsMonitor(cpu_stats=False),
    "spike detection": lambda: builtin.SpikeDetection(atol=1e3),
    "throughput monitor": lambda: builtin.ThroughputMonitor(lambda batch: len(batch[0])),
    "timer": lambda: builtin.Timer(),
}
FLAGS = {"checkpoints": "enable_checkpointing", "progress bar": "enable_progress_bar"}


@pytest.mark.parametrize("kind", CALLBACKS)
def test_a_callback_gives_the_same_weights_and_logged_values(target, kind):
    if kind == "weight averaging" and not hasattr(builtin, "WeightAveraging"):
        pytest.skip("new in Lightning 2.6")
    settings = {"callbacks": lambda: [CALLBACKS[kind]()], "max_epochs": 3, "log_every_n_steps": 1}
    settings |= {FLAGS[kind]: True} if kind in FLAGS else {}
    plain = fit(Validated, None, target, logger=Scalars(), **settings)
    fast = fit(Validated, FastPath(backend="eager", strict=True), target, logger=Scalars(), **settings)
    fast.assert_fast(target)
    assert_same_weights(fast.model, plain.model, 2e-4)
    for name in ("train_step", "train_epoch", "error"):
        logged, expected = fast.trainer.logger.series(name), plain.trainer.logger.series(name)
        assert logged and logged == [(step, pytest.approx(value, rel=2e-4)) for step, value in expected]


def test_a_pruned_layer_stays_in_its_region(target):
    def make():
        make.model = Task()
        return make.model

    def pruning():
        return [builtin.ModelPruning("l1_unstructured", [(make.model.net.stem, "weight")], amount=0.3)]

    fast = compare(make, target, callbacks=pruning, max_epochs=3)
    assert fast.region()["fast_calls"] > 12 and len(fast.report["regions"]) == 1
    assert fast.model.net.stem.weight.eq(0).any()


@pytest.mark.parametrize(
    "flags",
    [
        {"val_check_interval": 3, "max_epochs": 2},
        {"overfit_batches": 2, "max_epochs": 4},
        {"fast_dev_run": 5},
        {"inference_mode": False, "num_sanity_val_steps": 2},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"profiler": "simple"},
        {"profiler": "advanced"},
    ],
    ids=str,
)
def test_a_trainer_flag_keeps_its_meaning(target, flags):
    compare(Validated, target, tolerance=2e-4, **flags).assert_fast(target)


def test_anomaly_detection_sees_eagers_own_operations():
    assert "anomaly detection" in compare(Task, detect_anomaly=True).region()["reason"]


def test_the_pytorch_profiler_records_every_module(device):
    profiler = PyTorchProfiler()
    trainer = L.Trainer(
        **QUIET, accelerator=device, max_epochs=1, plugins=[FastPath(backend="eager")], profiler=profiler
    )
    trainer.fit(Task(), batches())
    assert any("net.blocks.1.conv" in event.name for event in profiler.function_events)


@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_the_tuner_finds_what_it_finds_without_fastpath(target, tool):
    class Tunable(Task):
        lr, batch_size = 0.05, 2

        def train_dataloader(self):
            return batches([self.batch_size] * 64)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    def tune(plugins):
        torch.manual_seed(0)
        model, trainer = Tunable(), L.Trainer(**QUIET, accelerator=target.accelerator, max_steps=8, plugins=plugins)
        if tool == "lr_find":
            found = Tuner(trainer).lr_find(model, max_lr=0.1, num_training=30).results["loss"]
        else:
            found = Tuner(trainer).scale_batch_size(model, steps_per_trial=4, max_trials=3)
        trainer.fit(model)
        return found, model.cpu().state_dict()

    fastpath = FastPath(backend="eager", strict=True)
    torch.testing.assert_close(tune([fastpath]), tune([]), rtol=1e-4, atol=1e-4)
    assert fastpath.report().regions[0].fast_calls == 6


def test_an_optimizer_that_calls_its_closure_many_times(target):
    class Searching(Task):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    compare(Searching, target, tolerance=2e-3, data=batches([4] * 3)).assert_fast(target)


def test_logging_and_a_metric_inside_a_region_are_kept(target):
    class Logging(ConvNet):
        def forward(self, x):
            features = self.features(x)
            self.owner[0].log("size", features.std())
            self.mean.update(features.mean())
            return self.head(features.mean((2, 3)))

    def make():
        task = Task(Logging())
        task.net.owner, task.net.mean = [task], torchmetrics.MeanMetric()
        return task

    plain, fast = (
        fit(make, fastpath, target, logger=Scalars(), log_every_n_steps=1)
        for fastpath in (None, FastPath(backend="aot_eager"))
    )
    assert fast.region("net.features")["fast_calls"] > 0 and len(fast.warnings) == 1
    torch.testing.assert_close(
        fast.trainer.logger.series("size"), plain.trainer.logger.series("size"), rtol=1e-4, atol=0
    )
    assert (len(fast.trainer.logger.series("size")), fast.model.net.mean.update_count) == (8, 8)
    torch.testing.assert_close(fast.model.net.mean.compute(), plain.model.net.mean.compute())


def test_the_model_can_be_traced_and_exported_after_a_run(target):
    fast = fit(Validated, FastPath(backend="aot_eager"), target)
    fast.assert_fast(target)
    model, x = fast.model.eval(), torch.randn(2, 3, 6, 6)
    if hasattr(torch.jit, "trace"):  # the newest torch has dropped it
        torch.testing.assert_close(model.to_torchscript(method="trace")(x), model(x))
    torch.testing.assert_close(torch.export.export(model.net, (x,)).module()(x), model(x))
