"""Time NeMo 2.4's own sd_train.py with and without ++model.fastpath=true. It needs a GPU, NeMo and APEX."""

import argparse
import importlib
import os
import runpy
import statistics
import sys
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.plugins.environments import LightningEnvironment

from benchmarks.common import markdown
from benchmarks.suite import peer_job, run_and_save
from lightning_fastpath.bench.rounds import Schedule
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.bench.workloads import PER_VARIANT, split_name
from lightning_fastpath.runs import Run

WORKLOADS = ("nemo-16", "nemo-bf16")
PEERS = ("fastpath", "eager", "eager-again")  # the second eager run shows how far two runs drift apart by themselves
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
    "exp_manager.create_checkpoint_callback=false",  # it would write gigabytes when the fit ends
]


def fit(stopwatch: Stopwatch, folder: str, workload: str, peer: str, script: str) -> None:
    """Runs the script as it is, with the stopwatch among its Trainer's callbacks."""
    sys.path.append(str(Path(__file__).parents[1] / "examples/nemo"))  # NeMo's wheel has a package `examples` too
    importlib.import_module("stand_ins")
    stopwatch.warm_up_steps, plain_fit = COMPARED_STEPS, L.Trainer.fit

    def timed_fit(trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        trainer.callbacks.append(stopwatch)
        plain_fit(trainer, *args, **kwargs)

    L.Trainer.fit = timed_fit
    os.environ["MASTER_PORT"] = str(LightningEnvironment().main_port)
    own = [f"trainer.precision={workload.removeprefix('nemo-')}", f"exp_manager.exp_dir={folder}"]
    sys.argv = [script, *OVERRIDES, *own, *["++model.fastpath.wait_for_compiler=true"] * (peer == "fastpath")]
    runpy.run_path(script, run_name="__main__")


def table(*runs: Run) -> str:
    step_ms = {each.name: statistics.median(each.step_ms) for run in runs for each in run.variants}
    losses = {name: each["losses"] for run in runs for name, each in run.settings[PER_VARIANT].items()}
    header = ["Precision", "Run", "Step, ms", "Speed-up", "Loss, first ten steps", "Last ten", "Largest gap to eager"]
    lines = []
    for name, ms in sorted(step_ms.items()):
        workload, peer = split_name(name)
        eager = f"{workload}/eager"
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses[name], losses[eager], strict=True))
        means = [f"{statistics.mean(part):.4f}" for part in (losses[name][:10], losses[name][-10:])]
        cells = [f"{ms:.1f}", f"{step_ms[eager] / ms:.2f}x", *means, f"{gap:.4f}"]
        lines.append([workload.removeprefix("nemo-"), peer, *cells])
    return markdown(header, lines, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sd_train", description=__doc__)
    parser.add_argument("script", type=Path, help="sd_train.py in a checkout of NeMo at v2.4.0")
    parser.add_argument("--output", type=Path, default=Path("runs/sd_train.json"))
    arguments = parser.parse_args()
    if not (arguments.script.parent / "conf/sd_train.yaml").is_file():
        parser.error(f"{arguments.script} has no conf/sd_train.yaml beside it. Name the script in NeMo's checkout.")
    script = str(arguments.script.resolve())
    jobs = [peer_job(__file__, workload, peer, script=script) for workload in WORKLOADS for peer in PEERS]
    run = run_and_save("benchmarks.sd_train", jobs, Schedule(10, profile=False), arguments.output, len(jobs))
    if len(run.variants) < len(jobs):
        raise SystemExit("A run has failed. Its output is above.")
    print(table(run))


if __name__ == "__main__":
    main()
