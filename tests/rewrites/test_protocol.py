"""A rewrite is one file and one line, with its options."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_fastpath import FastPath, rewrites
from lightning_fastpath.errors import FallbackError
from lightning_fastpath.rewrites.protocol import ConflictingEdits, Edit, Rewrite
from tests.test_docs import blocks
from tests.training import ROOT, Task, compare, fit

USES = """
import pytest
from lightning_fastpath import FastPath
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.runtime import stopwatch
from lightning_fastpath.tune import search
from tests.test_docs import Swishing
from tests.training import ConvNet, Task, fit

def applied(plugin):
    return fit(lambda: Task(ConvNet(Swishing)), plugin).rewrites.get("swish")

assert applied(FastPath(backend="aot_eager")) == 2
assert applied(FastPath.from_config({"backend": "aot_eager", "swish": "off"})) is None
assert applied(FastPath([{"path": "net", "swish": False}], backend="aot_eager")) is None
for wrong, message in [({"swish": "fast"}, "`swish` cannot be"), ({"swich": False}, "Did you mean 'swish'")]:
    with pytest.raises(ConfigError, match=message):
        FastPath(**wrong)
search.usable_cores = lambda: 1
stopwatch.prepared_ms = lambda spec, sample, prepared: 9 - 4 * prepared.is_compiled + prepared.program.counts["swish"]
assert applied(FastPath(backend="aot_eager", tune=True, plan="plan.json")) is None
assert applied(FastPath(backend="aot_eager", plan="plan.json")) is None
"""


def test_the_guides_rewrite_gets_its_option_in_arguments_configs_regions_the_search_and_plans():
    package = shutil.copytree(ROOT / "lightning_fastpath", Path("lightning_fastpath"))
    (package / "rewrites/swish.py").write_text(blocks("extending", "python")[0])
    table = package / "rewrites/__init__.py"
    table.write_text(table.read_text().replace("_IN_ORDER = (\n", '_IN_ORDER = (\n    "swish:Swish",\n'))
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}  # after the working folder
    run = subprocess.run([sys.executable, "-c", USES], env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(Path("plan.json").read_text())["regions"][0]["swish"] is False


def replacing(name, layer):
    def prepare(self, site):
        weight = site.modules[0].get_submodule(layer).weight
        return Edit(counts={name: 1}, weights=lambda: [(weight, weight.detach().clone())])

    return type(name, (Rewrite,), {"name": name, "prepare": prepare})


def test_two_edits_of_one_weight_are_an_error_that_names_both(monkeypatch):
    monkeypatch.setattr(rewrites, "REWRITES", (replacing("one", "head"), replacing("two", "stem")))
    assert compare(Task).rewrites.keys() >= {"one", "two"}

    monkeypatch.setattr(rewrites, "REWRITES", (replacing("one", "head"), replacing("two", "head")))
    with pytest.raises(FallbackError, match=r"one and two both replace head\.weight") as raised:
        fit(Task, FastPath(backend="eager", strict=True))
    assert isinstance(raised.value.__cause__, ConflictingEdits)
    run = compare(Task, warns=1)
    assert "one and two both replace" in run.warnings[0] and not run.rewrites.keys() & {"one", "two"}


def test_a_rewrite_that_raises_while_it_is_prepared_costs_only_the_rewrites(monkeypatch):
    class Greedy(Rewrite):
        name = "greedy"

        def prepare(self, site):
            raise torch.OutOfMemoryError("no room for a copy")

    monkeypatch.setattr(rewrites, "REWRITES", (Greedy,))
    run = compare(Task, warns=1)
    assert "no room for a copy" in run.warnings[0] and "greedy" in run.warnings[0] and run.region()["fast_calls"]
    with pytest.raises(FallbackError) as raised:
        fit(Task, FastPath(backend="eager", strict=True))
    assert isinstance(raised.value.__cause__, torch.OutOfMemoryError)
