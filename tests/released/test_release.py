"""All that release 63e9f2f offered is still there, and all that it stored opens. Its own code wrote `63e9f2f/`."""

import json
from pathlib import Path

import torch

from lightning_fastpath import FastPath, accelerate, rewrites
from lightning_fastpath.cli import main
from lightning_fastpath.rewrites.protocol import Declined, Rewrite
from lightning_fastpath.runs import Run
from lightning_fastpath.tune import identity
from lightning_fastpath.tune.plans import SavedPlan
from tests.released import snapshot
from tests.training import Task, assert_same_weights, fit

RELEASE = Path(__file__).with_name("63e9f2f")


def test_the_interface_has_only_grown():
    released, now = json.loads((RELEASE / "interface.json").read_text()), snapshot.interface()
    for name, parameters in released["signatures"].items():
        present = now["signatures"][name]
        assert [each for each in present if each in parameters] == parameters, name
        positional = [each for each in parameters if "POSITIONAL" in each]
        assert present[: len(positional)] == positional, name
        assert all("=" in each for each in present if each not in parameters), f"{name} needs another argument"
    for kind in ("flags", "names"):
        for name, items in released[kind].items():
            assert not set(items) - set(now[kind][name]), name


def test_a_rewrite_written_for_it_reads_the_same_site(monkeypatch):
    class Reading(Rewrite):
        name = "reading"

        def prepare(self, site):
            return Declined(f"{site.ambient.device_type} {site.options.channels_last} {site.options.group_norm}")

    monkeypatch.setattr(rewrites, "REWRITES", (*rewrites.REWRITES, Reading))
    assert fit(Task, FastPath(backend="eager", group_norm=False)).skipped("reading") == "cpu auto False"


def test_its_plan_opens_whole_and_is_followed(monkeypatch):
    path = RELEASE / "fastpath-plan.json"
    plan = SavedPlan.load(path)
    plan.save("again.json")
    assert json.loads(Path("again.json").read_text()) == json.loads(path.read_text())
    monkeypatch.setattr(identity, "hardware", lambda device: plan.hardware)
    run = fit(Task, FastPath(backend="eager", plan=path))
    run.assert_fast()
    assert not run.warnings and ("channels_last" in run.rewrites) == (plan.regions[0].channels_last is True)


def test_its_run_record_opens_whole_and_is_reported(capsys):
    path = RELEASE / "fastpath-run.json"
    Run.load(path).save("again.json")
    assert json.loads(Path("again.json").read_text()) == json.loads(path.read_text())
    assert main(["report", str(path)]) == 0 and "net" in capsys.readouterr().out


def test_its_checkpoint_resumes_as_if_eager_had_never_stopped(target):
    resumed = fit(Task, FastPath(backend="eager"), target, ckpt_path=RELEASE / "last.ckpt", max_epochs=2)
    resumed.assert_fast(target)
    assert resumed.trainer.global_step == 16 and len(resumed.model.losses) == 8
    assert_same_weights(resumed.model, fit(Task, max_epochs=2).model, 1e-4)


def test_a_plugin_that_it_pickled_into_a_checkpoint_keeps_its_report_and_options_and_trains():
    (plugin,) = torch.load(RELEASE / "with-plugin.ckpt", weights_only=False)["plugins"]
    assert [(region.path, region.fast_calls) for region in plugin.report().regions] == [("net", 6)]
    run = fit(Task, plugin)
    run.assert_fast()
    assert run.rewrites["channels_last"] == 3 and not run.skipped("group_norm")


def test_a_whole_model_that_it_pickled_runs_its_own_weights_and_is_saved_without_our_names():
    layer, x = torch.load(RELEASE / "whole-model.pt", weights_only=False), torch.ones(2)
    torch.testing.assert_close(layer(x), layer.weight @ x + layer.bias)
    torch.save(accelerate(layer, backend="eager"), "again.pt")
    assert b"lightning_fastpath" not in Path("again.pt").read_bytes()
