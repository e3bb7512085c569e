"""What FastPath costs where it has nothing to gain, and what logging the throughput costs in a step."""

import argparse
import itertools
import statistics
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from benchmarks.common import DEVICE, markdown
from benchmarks.suite import peer_job, run_and_save
from lightning_fastpath import FastPath, ThroughputLogger
from lightning_fastpath.bench.rounds import Schedule
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.runs import Measurement, Run

# Width, samples, and the steps of a round, which is long enough to take in the logging that is done in batches.
SIZES = {"matmuls": (2048, 8192, 30) if DEVICE.type == "cuda" else (384, 1024, 4), "trivial": (8, 8, 200)}
ADDED = {
    "Callback": L.Callback,
    "FastPath": lambda: FastPath(wait_for_compiler=True),
    "ThroughputLogger": ThroughputLogger,
}
PEERS = {"matmuls": ("eager", "Callback", "FastPath"), "trivial": ("eager", "Callback", "ThroughputLogger")}


class Matmuls(L.LightningModule):
    """Nothing but matmuls, which no compiler can improve, and an optimizer that is not fused."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(3)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(batch).float().square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(self.parameters(), lr=1e-6)


def fit(stopwatch: Stopwatch, folder: str, workload: str, peer: str) -> None:
    width, samples, stopwatch.round_steps = SIZES[workload]
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [stopwatch, *([ADDED[peer]()] if peer in ADDED else [])]
    trainer = L.Trainer(devices=1, max_epochs=1, logger=TensorBoardLogger(folder), callbacks=callbacks, **quiet)
    trainer.fit(Matmuls(width), itertools.repeat(torch.randn(samples, width, device=DEVICE)))


def table(run: Run) -> str:
    lines, variants = [], {each.name: each for each in run.variants}
    for model, (_, *peers) in PEERS.items():
        without = variants[f"{model}/eager"]
        for peer in peers:
            lines.append([model, f"`{peer}()`", *_cells(without, variants[f"{model}/{peer}"])])
    return markdown(["Model", "Added", "Step without, ms", "Cost, µs", "Ratio, with 95% interval"], lines, labels=2)


def _cells(without: Measurement, added: Measurement) -> list[str]:
    """By the medians of the rounds, each against the same round without."""
    pairs = list(zip(without.step_ms, added.step_ms, strict=True))
    ratios, cost = sorted(b / a for a, b in pairs), statistics.median(b - a for a, b in pairs) * 1e3
    outside = max(int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5), 0)  # the median's 95% interval
    ratio = f"{statistics.median(ratios):.3f} ({ratios[outside]:.3f} to {ratios[-1 - outside]:.3f})"
    return [f"{statistics.median(without.step_ms):.2f}", f"{cost:.0f}", ratio]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=12 if DEVICE.type == "cuda" else 60)
    parser.add_argument("--processes", type=int, default=1, help="for each row")
    parser.add_argument("--output", type=Path, default=Path("runs/overhead.json"))
    arguments = parser.parse_args()
    jobs = [peer_job(__file__, model, peer) for model, peers in PEERS.items() for peer in peers]
    schedule = Schedule(arguments.rounds, profile=False)
    print(table(run_and_save("overhead", jobs, schedule, arguments.output, len(jobs), arguments.processes)))


if __name__ == "__main__":
    main()
