"""The manual's examples run, its commands parse, and its links lead somewhere."""

import argparse
import ast
import importlib
import inspect
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import get_args

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_fastpath import FastPath, FastPathStrategy, backends, rewrites
from lightning_fastpath.cli.arguments import parser
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.runtime.states import EntryState
from tests.training import QUIET, ROOT, Block, ConvNet, Task, batches, compare

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


NO_TRAINERS = ("architecture", "debugging", "extending")
USERS_EXAMPLES = [page for page in PAGES if blocks(page, "python") and page not in NO_TRAINERS]


def defined_by(block):
    names = {}
    exec(block, names)
    return names


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(108, 2, bias=False)

    def encode(self, x):
        return self.layer(x.flatten(1))


class Model(Task):
    """It has the parts that the manual names."""

    def __init__(self):
        super().__init__(nn.Module())
        self.vae, self.unet, self.net.lora_gate = Encoder(), nn.Linear(2, 2, bias=False), nn.Identity()

    def loss(self, x, y):
        return (self.unet(self.vae.encode(x)) - y).square().mean()


def train(trainer):
    trainer.fit(Model(), batches())
    (report,) = [each.report() for each in trainer.callbacks if isinstance(each, FastPath)]
    assert report.regions, report
    for region in report.regions:  # a search goes by the clock, and may find that eager is as fast
        assert (region.status == "active" and region.fast_calls) or re.search("search|plan", region.reason), report


@pytest.mark.parametrize("page", USERS_EXAMPLES)
def test_each_trainer_and_plugin_trains(page):
    trainer = partial(L.Trainer, **QUIET, max_epochs=1, devices=1)
    names = {"Trainer": trainer, "FastPath": FastPath, "FastPathStrategy": FastPathStrategy, "model": nn.Linear(2, 2)}
    for statement in ast.parse("\n".join(blocks(page, "python"))).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), names)
            continue
        made = eval(ast.unparse(statement.value), names)
        if isinstance(made, L.Trainer | FastPath):
            train(made if isinstance(made, L.Trainer) else trainer(plugins=[made]))


def test_the_yaml_works_with_lightnings_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(*blocks("options", "yaml"))
    defaults = {**QUIET, "max_epochs": 1, "devices": 1}
    cli = LightningCLI(Model, None, None, trainer_defaults=defaults, args=["--config", "config.yaml"], run=False)
    train(cli.trainer)


class Swishing(Block):
    def forward(self, x):
        y = self.norm(x)
        return x + self.conv(torch.sigmoid(y) * y)


def test_the_guides_rewrite_applies(monkeypatch):
    monkeypatch.setattr(rewrites, "REWRITES", (defined_by(blocks("extending", "python")[0])["Swish"],))
    run = compare(lambda: Task(ConvNet(Swishing)), options={"backend": "aot_eager"})
    run.assert_fast()
    assert run.rewrites["swish"] == 2


def test_the_guides_backend_compiles(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "unfused", defined_by(blocks("extending", "python")[1])["create"])
    region = compare(Task, options={"backend": "unfused"}).region()
    assert (region["backend"], region["compiled_blocks"], region["fast_calls"]) == ("unfused", 2, 6)
    with pytest.raises(ConfigError, match="takes no"):
        FastPath(backend="unfused", backend_options={"fast": True})


def commands(*start):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    found = [words for line in lines if (words := shlex.split(line, comments=True))[: len(start)] == [*start]]
    assert found
    return found


def test_the_commands_exist_and_take_their_flags(monkeypatch):
    for _, *words in commands("fastpath"):
        file = getattr(parser().parse_args(words), "target", "").partition(":")[0]
        assert (ROOT / file).exists()
    for _, target, *_ in commands("make"):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda self: sys.exit(parse(self) and "parsed"))
    for _, _, module, *words in commands("python", "-m"):
        monkeypatch.setattr(sys, "argv", [module, *words])
        with pytest.raises(SystemExit, match="parsed"):
            importlib.import_module(module if "." in module else f"{module}.__main__").main()


def test_the_architecture_page_names_what_exists():
    page, package = PAGES["architecture"].read_text(), ROOT / "lightning_fastpath"
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    states = {state.__name__ for state in get_args(EntryState)}
    assert set(re.findall(r"(\w+) -->", blocks("architecture", "mermaid")[0])) | {"Disabled"} == states
    for cls, method in re.findall(r"`([A-Z]\w+)\.(\w+)`", page):
        assert re.search(rf"\nclass {cls}\b((?!\nclass ).)*def {method}\(", source, re.DOTALL), (cls, method)
    assert all(any(package.rglob(file)) for file in re.findall(r"`([\w/]+\.py)`", page))
    for part in package.iterdir():
        assert part.name.startswith(("__", "py.")) or re.search(rf"\n\| [^|]*`{part.stem}/?`", page), part


def test_every_argument_has_its_row():
    names = inspect.signature(FastPath).parameters.keys() - {"unknown"}
    assert not [name for name in names if f"\n| `{name}` |" not in PAGES["options"].read_text()]


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page == "README" or f"({PAGES[page].relative_to(ROOT).as_posix()})" in PAGES["README"].read_text()
