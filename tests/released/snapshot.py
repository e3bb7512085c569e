"""What a release offers and what it stores. Run in a checkout of it, this writes them to the working folder."""

import inspect
import json
import pkgutil
from pathlib import Path

import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_fastpath import FastPath, ThroughputLogger, accelerate, backends, rewrites
from lightning_fastpath.cli.arguments import parser
from tests.training import Scalars, Task, fit

NAMES = """
:FastPath :FastPath.from_config :FastPath.report :FastPath.warmed_up :FastPathStrategy :FastPathStrategy.report
:ThroughputLogger :accelerate .api:accelerate .api:report .cli:main .nn:GroupNorm .runs:Run .runs:Run.load
.runs:Run.save .runs:Measurement .runs:Kernel .errors:ConfigError .errors:FallbackError .errors:FastPathWarning
.integrations.entry_point:callbacks .backends.compiled:Compiled .rewrites.nodes:fuse .rewrites.nodes:only_user
.rewrites.protocol:Edit .rewrites.protocol:Declined .rewrites.protocol:Site.layouts .rewrites.protocol:Rewrite.prepare
.rewrites.protocol:Rewrite.check
""".split()  # noqa: SIM905

EMPTY = ("causes", "evaluation", "fallbacks", "verdict")  # in the report of that fit


def parameters(item):
    """Or for an exception, its bases."""
    if isinstance(item, property):
        return []
    if isinstance(item, type) and issubclass(item, BaseException):
        return [base.__name__ for base in item.__mro__[1:]]
    found = inspect.signature(item).parameters.values()
    return [f"{each.replace(annotation=each.empty)} ({each.kind.name})" for each in found]


def flags():
    (commands,) = parser()._subparsers._group_actions
    return {
        name: [f"{each.option_strings or each.dest} = {each.default!r}" for each in command._actions]
        for name, command in commands.choices.items()
    }


def interface():
    logger = Scalars()
    throughput = ThroughputLogger(peak_tflops=1)
    report = fit(Task, FastPath(backend="eager", throughput=throughput), logger=logger).report
    rows = {key: rows[0] if isinstance(rows, list) else rows for key, rows in report.items() if key not in EMPTY}
    site = pkgutil.resolve_name("lightning_fastpath.rewrites.protocol:Site")
    return {
        "signatures": {name: parameters(pkgutil.resolve_name(f"lightning_fastpath{name}")) for name in NAMES},
        "flags": flags(),
        "names": {
            "report": list(report),
            **{f"report.{key}": list(row) for key, row in rows.items() if row},
            "scalars": sorted({name for _, scalars in logger.rows for name in scalars}),
            "rewrites": [create().name for create in rewrites.REWRITES],
            "backends": list(backends.BACKENDS),
            "Site": [name for name in (*site.__annotations__, *vars(site)) if not name.startswith("_")],
        },
    }


def store():
    class Keeping(Task):
        def on_save_checkpoint(self, checkpoint):
            del plugins[0].log, plugins[0].log_dict  # this module's methods, which Lightning has put there
            checkpoint["plugins"] = plugins  # as libraries do that keep the Trainer's arguments as hyperparameters

    fit(Task, FastPath(backend="eager", tune=True, plan="fastpath-plan.json"), logger=CSVLogger(".", "", ""))
    plugins = [FastPath([{"path": "net", "channels_last": True}], backend="eager", group_norm=False)]
    run = fit(Keeping, plugins[0])
    run.trainer.save_checkpoint("with-plugin.ckpt")
    fit(Task, FastPath(backend="eager")).trainer.save_checkpoint("last.ckpt")
    layer = torch.nn.Linear(2, 2)
    layer.forward = layer.forward  # as in a model that was accelerated, saved and loaded once before
    torch.save(accelerate(layer, backend="eager"), "whole-model.pt")


if __name__ == "__main__":
    Path("interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    store()
