"""Small models, and training them with and without FastPath."""

import random
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath, kernels
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.cudagraphs import graphs, stages
from lightning_fastpath.errors import FastPathWarning
from lightning_fastpath.rewrites import channels_last
from lightning_fastpath.rewrites.protocol import Edit
from lightning_fastpath.tune.ab_test import ABTest
from tests import simulated_graphs

ROOT = Path(__file__).resolve().parents[1]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}


@dataclass(frozen=True)
class Target:
    accelerator: str = "cpu"
    graphs: bool = False


CPU = Target()


def prepare_target(name, monkeypatch):
    if name.startswith("simulated"):
        simulated_graphs.install(monkeypatch)
    if name.endswith("staged"):  # the backward graph is cut after every gradient, as if under DDP
        monkeypatch.setattr(stages, "MIN_STAGE_BYTES", 1)
        monkeypatch.setattr(graphs, "is_distributed", lambda: True)
    return Target("cuda" if name.startswith("cuda") else "cpu", graphs=name != "cpu")


def skip_the_ab_test(monkeypatch):
    monkeypatch.setattr(ABTest, "_start", lambda self, facts: self._end_untimed(Code.ENDED_EARLY()))


def skip_the_interpreted_layout_kernel(monkeypatch):
    """Channels-last then runs as it does for users on a CPU."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(channels_last, "_KernelConvolution", channels_last._PlainConvolution)


def apply_on_any_device(monkeypatch, rewrite, graph_pass):
    monkeypatch.setattr(rewrite, "prepare", lambda self, site: Edit(graph_pass=graph_pass))


def take_any_device_for_a_gpu(monkeypatch, module):
    """Its kernels then run in Triton's interpreter."""
    monkeypatch.setattr(module, "kernels", types.SimpleNamespace(**{**vars(kernels), "on_gpu": lambda _: True}))


class Block(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, channels), nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x)))


class ConvNet(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.ModuleList([block(), block()])
        self.head = nn.Linear(8, 2)

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


class Task(L.LightningModule):
    """Trains ``net`` and keeps its losses. A test overrides ``loss`` or the hooks."""

    def __init__(self, net=None):
        super().__init__()
        self.net = ConvNet() if net is None else net
        self.losses = []

    def loss(self, x, y):
        return F.mse_loss(self.net(x).to(y.dtype), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.losses.append(loss.detach().clone())
        return loss

    def configure_optimizers(self):
        # Not Adam, which would turn the rounding error of a gradient that should be zero into a whole step.
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


class Scalars(Logger):
    name, version = "scalars", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def series(self, name):
        return [(step, metrics[name]) for step, metrics in self.rows if name in metrics]


def batches(sizes=(4,) * 8, side=6):
    generator = torch.Generator().manual_seed(1)
    pairs = [
        (torch.randn(n, 3, side, side, generator=generator), torch.randn(n, 2, generator=generator)) for n in sizes
    ]
    return torch.utils.data.DataLoader(pairs, batch_size=None)


@dataclass
class Fit:
    model: L.LightningModule
    trainer: L.Trainer
    fastpath: FastPath | None
    warnings: list[str]

    @property
    def report(self):
        return self.fastpath.report().to_dict()

    @property
    def rewrites(self):
        return {rewrite["name"]: rewrite["count"] for rewrite in self.report["rewrites"]}

    def region(self, path="net"):
        return {region["path"]: region for region in self.report["regions"]}[path]

    def skipped(self, what):
        return " ".join(row["reason"] for row in self.report["skipped"] if row["what"] == what)

    def cause(self, what):
        return " ".join(row["reason"] for row in self.report["causes"] if row["what"] == what)

    def assert_fast(self, target=CPU, path="net"):
        region = self.region(path)
        assert region["status"] == "active", self.fastpath.report()
        assert region["fast_calls"] > 0, self.fastpath.report()
        assert (region["graph_replays"] > 0) == target.graphs, self.fastpath.report()


def fit(make_model, fastpath=None, target=CPU, data=None, ckpt_path=None, callbacks=list, **arguments):
    torch.manual_seed(0)
    random.seed(0)
    model = make_model()
    defaults = {**QUIET, "accelerator": target.accelerator, "devices": 1, "max_epochs": 1}
    trainer = L.Trainer(plugins=[fastpath] if fastpath else None, callbacks=callbacks(), **{**defaults, **arguments})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, batches() if data is None else data, ckpt_path=ckpt_path)
    return Fit(model, trainer, fastpath, [str(each.message) for each in caught if each.category is FastPathWarning])


def assert_same_weights(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


def compare(make_model, target=CPU, options=None, tolerance=2e-5, warns=0, **arguments):
    """Train both ways, assert the same losses, weights and random state, and return the FastPath run."""
    eager = fit(make_model, None, target, **arguments)
    random_after = torch.rand(1, device=target.accelerator), random.random()
    fast = fit(make_model, FastPath(**{"backend": "eager", **(options or {})}), target, **arguments)
    assert (torch.rand(1, device=target.accelerator), random.random()) == random_after
    assert len(fast.warnings) == warns, fast.warnings
    torch.testing.assert_close(fast.model.losses, eager.model.losses, rtol=tolerance, atol=tolerance)
    assert_same_weights(fast.model, eager.model, tolerance)
    return fast
