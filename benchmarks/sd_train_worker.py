"""Runs the script that SD_TRAIN names, as it is, with a stopwatch among its Trainer's callbacks."""

import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.plugins.environments import LightningEnvironment

from benchmarks.scheduler import ROOT
from benchmarks.worker import Stopwatch

COMPARED_STEPS = 80
OVERRIDES = [
    "model.micro_batch_size=1",
    "model.global_batch_size=1",
    "model.unet_config.channel_mult=[1]",
    "model.unet_config.attention_resolutions=[1]",
    "model.inductor=False",
    "model.data.synthetic_data=true",
    "model.data.num_workers=4",
    "model.first_stage_config.from_pretrained=null",
    "model.unet_config.use_flash_attention=false",  # flash-attn is not installed
    "model.optim.lr=1e-4",
    "model.optim.sched.warmup_steps=10",  # so that the compared steps move the loss
]


def measure(workload: str, peer: str, folder: Path, profile: bool) -> None:
    sys.path.append(str(ROOT / "examples/nemo"))  # NeMo's wheel has a package `examples` of its own
    importlib.import_module("stand_ins")
    fit = L.Trainer.fit

    def timed_fit(trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        trainer.callbacks.append(Stopwatch(folder, profile, COMPARED_STEPS))
        fit(trainer, *args, **kwargs)

    L.Trainer.fit = timed_fit
    os.environ["MASTER_PORT"] = str(LightningEnvironment().main_port)
    sys.argv = [
        os.environ["SD_TRAIN"],
        *OVERRIDES,
        f"trainer.precision={workload.removeprefix('nemo-')}",
        f"exp_manager.exp_dir={folder}",
        *["++model.fastpath=true"] * (peer == "fastpath"),
    ]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    name, peer, folder, *flags = sys.argv[1:]
    measure(name, peer, Path(folder), "--profile" in flags)
