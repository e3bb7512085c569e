"""Releases of torch and Lightning that are too old, untried, or lack something."""

import configparser
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import torch

from lightning_fastpath import FastPath, ThroughputLogger, accelerate
from lightning_fastpath.api import report
from lightning_fastpath.core import versions
from lightning_fastpath.errors import ConfigError, FallbackError, FastPathWarning
from lightning_fastpath.integrations.lightning import internals
from tests.training import ROOT, ConvNet, Scalars, Task, compare, fit

OBSTACLES = {
    "it needs torch 2.11 or later, and this is torch 2.9.1+cpu": lambda m: m.setattr(torch, "__version__", "2.9.1+cpu"),
    "it needs Lightning 2.4 or later, and this is Lightning 2.2.5": lambda m: m.setattr(pl, "__version__", "2.2.5"),
    "lacks torch._C._storage_Use_Count": lambda m: m.delattr(torch._C, "_storage_Use_Count"),
    "lacks Trainer.fit_loop._gone": lambda m: m.setattr(internals, "_NEEDED_DURING_A_FIT", ["fit_loop._gone"]),
}


def test_an_installation_asks_for_no_version_of_torch_or_lightning():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert {"torch", "lightning"} <= set(setup["options"]["install_requires"].split())


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_is_named_once_and_training_is_eagers(reason, monkeypatch):
    OBSTACLES[reason](monkeypatch)
    run = compare(Task, options={"regions": [{"path": "net", "channels_last": True}]}, tolerance=0, warns=1)
    assert reason in run.warnings[0] and reason in run.skipped("everything") and not run.report["regions"]
    with pytest.raises(FallbackError, match="strict=False"):
        fit(Task, FastPath(strict=True))
    run = fit(Task, logger=(logger := Scalars()), callbacks=lambda: [ThroughputLogger()])
    assert not logger.rows and len(run.warnings) == 1 and reason in run.warnings[0]


def test_a_wrong_option_is_still_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(ConfigError, match="`verify` cannot be"):
        FastPath(verify="maybe")


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_accelerate_keeps_its_precision_on_an_old_torch(precision, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    with pytest.warns(FastPathWarning, match="needs torch 2.11"):
        net = accelerate(ConvNet(), precision=precision, regions=["features"])
    x = torch.randn(1, 3, 4, 4)
    assert net(x).dtype == net.features(x).dtype == torch.bfloat16
    assert "needs torch 2.11" in report(net).skipped[0].reason


@pytest.mark.parametrize(("package", "name"), [(torch, "torch"), (pl, "Lightning")], ids=["torch", "lightning"])
def test_an_untried_version_is_mentioned_once_and_used(package, name, monkeypatch):
    versions.mention_if_untried.cache_clear()
    monkeypatch.setattr(package, "__version__", "2.100.0.dev1")
    first, second = compare(Task, warns=1), compare(Task)
    assert f"tried with {name}" in first.warnings[0] and "2.100.0.dev1" in first.warnings[0]
    first.assert_fast()
    second.assert_fast()


@pytest.mark.parametrize("version", ["2.11.0a0+gitabc", "2.16.3+rocm7.0"])
def test_a_build_of_a_tried_release_counts_as_tried(version):
    assert not versions.too_old("torch", version) and not versions.untried("torch", version)


SCRIPT = """
import sys, types, lightning as L, torch
{damage}
from lightning_fastpath import FastPath, FastPathStrategy, ThroughputLogger, accelerate
from lightning_fastpath.nn import GroupNorm

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 4), GroupNorm(2, 4))
    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

fastpath = FastPath(backend="eager")
trainer = L.Trainer(accelerator="cpu", max_epochs=1, barebones=True, plugins=[fastpath])
trainer.fit(Model(), iter(torch.randn(5, 4, 2)))
print(trainer.global_step, "steps", fastpath.report().to_dict())
"""
DAMAGE = {
    "has no attribute '_is_cow_tensor'": "del torch._C._is_cow_tensor",
    "'fast_calls': 3": """
old = sys.modules["pytorch_lightning"] = types.ModuleType("pytorch_lightning")
vars(old).update(vars(L.pytorch), __version__="2.2.5", Trainer=type("Trainer", (), {"__init__": lambda self: None}))
old.strategies = types.SimpleNamespace(Strategy=L.pytorch.strategies.Strategy)
""",
}


@pytest.mark.parametrize("expected", DAMAGE, ids=["a name needed at import is gone", "an old second Lightning"])
def test_the_package_imports_and_trains(expected):
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})" + SCRIPT.format(damage=DAMAGE[expected])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "5 steps" in done.stdout and expected in done.stdout, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
