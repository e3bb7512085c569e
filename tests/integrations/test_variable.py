"""The environment variable FASTPATH, and ``enabled``."""

import os
import re
import subprocess
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_fastpath import FastPath, FastPathStrategy, accelerate
from lightning_fastpath.api import report
from lightning_fastpath.errors import ConfigError
from tests.integrations.test_override import Configured, fastpaths
from tests.training import QUIET, ROOT, ConvNet, Scalars, Task, assert_same_weights, fit


def backends(run):
    return [region.backend for plugin in fastpaths(run.trainer) for region in plugin.report().regions]


@pytest.mark.parametrize("value", ["1", "true", " On ", "YES"])
def test_a_true_value_turns_it_on_and_leaves_the_librarys_list_alone(monkeypatch, value):
    monkeypatch.setenv("FASTPATH", value)
    run = fit(Task, max_steps=2)
    assert len(backends(run)) == 1
    L.Trainer(callbacks=(given := []), **QUIET)
    assert not given


@pytest.mark.parametrize(
    "value",
    [
        "backend=aot_eager,exclude=net.stem,net.head",
        "backend=aot_eager exclude=[net.stem, net.head]",
        "backend = aot_eager; exclude = net.stem,net.head;",
        "fast.yaml",
        "lr=1/fast.yaml",
        "~/fast.yaml",
    ],
)
def test_it_takes_options_or_a_configs_path(monkeypatch, tmp_path, value):
    Path("lr=1").mkdir()
    for path in ("fast.yaml", "lr=1/fast.yaml"):
        Path(path).write_text("fastpath:\n  backend: aot_eager\n  exclude: [net.stem, net.head]\n")
    plain = fit(Task)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FASTPATH", value)
    run = fit(Task)
    assert backends(run) == ["aot_eager"] * 2
    assert_same_weights(run.model, plain.model)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("eager", "no such file. Set it to 1"),
        ("2", "no such file"),
        ("backnd=eager", "FASTPATH: Unknown FastPath option 'backnd'. Did you mean 'backend'"),
        ("strict=1,strict=0", "twice"),
    ],
)
def test_a_wrong_value_is_named(monkeypatch, value, message):
    monkeypatch.setenv("FASTPATH", value)
    with pytest.raises(ConfigError, match=message):
        L.Trainer(**QUIET)


def test_the_scripts_and_the_models_own_settings_win(monkeypatch):
    class Own(Task):
        def configure_callbacks(self):
            return FastPath(backend="eager")

    monkeypatch.setenv("FASTPATH", "backend=aot_eager")
    assert backends(fit(Task, FastPath(backend="eager"))) == backends(fit(Own)) == ["eager"]
    assert backends(fit(Task, callbacks=lambda: [FastPath(backend="eager")])) == ["eager"]
    assert backends(fit(lambda: Configured("fastpath.backend=eager"))) == ["eager"]
    assert backends(fit(lambda: Configured("fastpath=false"))) == backends(fit(Task, FastPath(enabled=False))) == []
    assert backends(fit(Configured)) == ["aot_eager"]


@pytest.mark.parametrize(("value", "options"), [("0", {}), ("off", {}), ("", {"enabled": False})])
def test_it_is_switched_off_everywhere(monkeypatch, value, options):
    monkeypatch.setenv("FASTPATH", value)
    options, logger = {**options, "strict": True, "cuda_graphs": True}, Scalars()
    overrides = [f"fastpath.{name}={value}" for name, value in options.items()]
    runs = fit(Task, FastPath(**options), logger=logger), fit(Task, strategy=FastPathStrategy(**options))
    for run in (*runs, fit(lambda: Configured(*overrides))):
        assert_same_weights(run.model, fit(Task).model, 0)
        assert not run.warnings and "switched off" in str(fastpaths(run.trainer)[0].report())
    assert not logger.rows and not fastpaths(fit(Task).trainer)

    L.Fabric(accelerator="cpu", callbacks=[FastPath(**options)]).setup(net := ConvNet())
    assert "forward" not in vars(net)
    accelerate(net, precision="bf16-mixed", **options)
    assert net(torch.ones(1, 3, 6, 6)).dtype == torch.bfloat16 and "switched off" in str(report(net))


def test_neuralforecast_forecasts_the_same_with_it(tmp_path):
    if not (python := ROOT / ".venv/forecasting/bin/python").exists():
        pytest.skip("needs `make environments`")
    command = [python, ROOT / "examples/forecasting.py", "LSTM", "6"]
    eager, fast = (
        subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "FASTPATH": value}, text=True)
        for value in ("0", "backend=aot_eager")
    )
    assert "FastPath" not in eager and re.search(r"mlp_decoder +active +aot_eager", fast) and "fused_optimizer" in fast
    found, expected = ([float(each) for each in text.partition("Forecast:")[2].split()] for text in (fast, eager))
    assert len(found) == 12 and found == pytest.approx(expected, rel=1e-4)
