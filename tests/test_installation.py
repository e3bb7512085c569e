"""The package as users get it, in a process of its own outside the checkout."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest

from lightning_fastpath.integrations.lightning import discovery
from tests.training import ROOT

TRAIN = """
import sys
sys.modules[{absent!r}] = None
import torch, {namespace} as pl
import lightning_fastpath
from lightning_fastpath import FastPath

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

fastpath = FastPath(backend="aot_eager")
pl.Trainer(accelerator="cpu", max_epochs=1, plugins=[fastpath]).fit(Model(), iter(torch.randn(5, 4, 2)))
print(lightning_fastpath.__file__, "fast calls:", fastpath.report().regions[0].fast_calls)
"""

BYSTANDER = """
import sys
sys.modules["pytorch_lightning"] = None
import lightning
lightning.Trainer()
imported = sorted(name.partition(".")[2] for name in sys.modules if name.startswith("lightning_fastpath"))
assert imported == ["", "integrations", "integrations.entry_point"], imported
"""

NOT_INSTALLED = """
from importlib import metadata
find = metadata.MetadataPathFinder.find_distributions
others = lambda *args, **kwargs: (each for each in find(*args, **kwargs) if each.name != "lightning-fastpath")
metadata.MetadataPathFinder.find_distributions = staticmethod(others)
assert not metadata.entry_points(group="lightning.pytorch.callbacks_factory", name="fastpath")
"""


def python(*arguments, path=""):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def assert_trains(site, namespace="lightning.pytorch", absent="pytorch_lightning", prelude=""):
    printed = python("-c", prelude + TRAIN.format(namespace=namespace, absent=absent), path=site)
    assert f"{site / 'lightning_fastpath' / '__init__.py'} fast calls: 3" in printed


def test_from_a_wheel_and_unnoticed_by_a_trainer_that_did_not_ask(tmp_path):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", "./source")
    python("-m", "pip", "install", "--no-deps", "--target", "site", *(tmp_path / "wheels").glob("*.whl"))
    assert_trains(tmp_path / "site", prelude=BYSTANDER)


@pytest.mark.skipif(not (ROOT / ".git").exists() or not find_spec("pytorch_lightning"), reason="needs a git checkout")
def test_from_a_git_url_with_only_pytorch_lightning(tmp_path):
    python("-m", "pip", "install", "--no-deps", "--target", "site", f"git+{ROOT.as_uri()}")
    assert_trains(tmp_path / "site", namespace="pytorch_lightning", absent="lightning")


def test_from_a_folder_that_is_not_installed(tmp_path):
    shutil.copytree(ROOT / "lightning_fastpath", "site/lightning_fastpath")
    assert_trains(tmp_path / "site", prelude=NOT_INSTALLED)


def test_each_listed_distribution_can_be_looked_up_in_a_checkout(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, discovery._Finder()])
    (name,) = {each.name for each in metadata.distributions() if isinstance(each, discovery._EntryPoints)}
    assert metadata.version(name) == "0"
