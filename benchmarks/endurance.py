"""A long run with validation and checkpoints: is memory flat, and is the loss as close to eager's as eager's own is?"""

import argparse
import itertools
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.common import environment, markdown, save
from examples.latent_diffusion import build, model_config
from examples.photographs import Crops, shipped_photographs
from lightning_fastpath import FastPath

SAMPLES = 10  # of memory and loss, each after a validation and a checkpoint
RUNS = ("fastpath", "eager", "eager again")


class Recorder(L.Callback):
    def __init__(self, interval: int) -> None:
        self.interval, self.losses, self.rows = interval, [], []

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"])
        if len(self.losses) == self.interval:
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes = {"host_mib": resident_pages * resource.getpagesize()}
            sizes |= {"allocated_mib": torch.cuda.memory_allocated(), "reserved_mib": torch.cuda.memory_reserved()}
            row = {"step": trainer.global_step, "loss": torch.stack(self.losses).mean().item()}
            self.rows.append(row | {name: round(size / 2**20) for name, size in sizes.items()})
            self.losses.clear()


def train(run: str, workload: str, steps: int) -> dict[str, Any]:
    L.seed_everything(0)
    config, device = model_config(workload), "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        module, tokenize = build(config.model)
    type(module).validation_step = lambda self, batch, _: self.log("validation_loss", self.loss(batch))
    size, batch_size = config.data.image_size, config.data.batch_size

    def batches(side: int, count: int) -> list[Any]:
        crops = Crops(shipped_photographs(), tokenize, side, count * batch_size, seed=0)
        return list(torch.utils.data.DataLoader(crops, batch_size))

    recorder, plugins = (
        Recorder(steps // SAMPLES),
        [FastPath(strict=True, wait_for_compiler=True)] if run == "fastpath" else [],
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            precision="bf16-mixed",
            devices=1,
            max_steps=steps,
            val_check_interval=recorder.interval,
            plugins=plugins,
            callbacks=[recorder, ModelCheckpoint(folder, every_n_train_steps=recorder.interval)],
            logger=TensorBoardLogger(folder),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        validation = torch.utils.data.DataLoader(batches(size // 2, 4), batch_size=None)
        trainer.fit(module, itertools.cycle(batches(size, 32)), validation)
    return {"rows": recorder.rows, "report": plugins[0].report().to_dict() if plugins else None}


def table(record: dict[str, Any]) -> str:
    header = ["Step", "Allocated, MiB", "Reserved, MiB", "Host, MiB", "Loss", "Eager's", "Eager's, again"]
    lines = []
    for rows in zip(*(record[run]["rows"] for run in RUNS), strict=True):
        memory = [str(rows[0][key]) for key in ("step", "allocated_mib", "reserved_mib", "host_mib")]
        lines.append([*memory, *(f"{row['loss']:.4f}" for row in rows)])
    return markdown(header, lines, labels=0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--workload", choices=["sd-small", "sd", "tiny"], default="sd-small")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("runs/endurance.json"))
    arguments = parser.parse_args()
    if arguments.steps < SAMPLES:
        parser.error(f"--steps must be at least {SAMPLES}")
    with ProcessPoolExecutor(len(RUNS), get_context("spawn")) as pool:  # together, since nothing is timed
        futures = {run: pool.submit(train, run, arguments.workload, arguments.steps) for run in RUNS}
    record = {"workload": arguments.workload, "environment": environment()}
    record |= {run: future.result() for run, future in futures.items()}
    save(record, arguments.output)
    print(table(record))


if __name__ == "__main__":
    main()
