"""What FastPath costs where it has nothing to gain, and what logging the throughput costs in a step."""

import argparse
import itertools
import statistics
import tempfile
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from benchmarks.common import environment, markdown, now, save
from lightning_fastpath import FastPath, ThroughputLogger
from lightning_fastpath.bench.stats.noise import block_means

ON_GPU = torch.cuda.is_available()
TURNS = 8  # in a round, which so takes in the logging that is done once a second


class Products(L.LightningModule):
    """Nothing but matrix products, which no compiler can improve, and an optimizer that is not fused."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(3)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(batch).float().square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(self.parameters(), lr=1e-6)


class Turns(L.Callback):
    """Once FastPath has warmed up, the fit waits in here between its turns. Short turns keep a shared machine fair."""

    def __init__(self, steps: int) -> None:
        self.steps, self.left, self.started = steps, None, 0.0
        self.go_on, self.times = SimpleQueue[bool](), SimpleQueue[float | None]()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if self.left is None:
            if trainer.global_step <= 5 or not all(getattr(each, "warmed_up", True) for each in trainer.callbacks):
                return
        elif self.left:
            self.left -= 1
            return
        self.times.put((now() - self.started) * 1e3 / self.steps)
        trainer.should_stop = not self.go_on.get()
        self.left, self.started = self.steps - 1, now()

    def next_time(self) -> float:
        if (milliseconds := self.times.get()) is None:
            raise RuntimeError("A fit has failed. Its traceback is above.")
        return milliseconds


def fit(width: int, samples: int, turns: Turns, added: list[L.Callback]) -> None:
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    try:
        batch = torch.randn(samples, width, device="cuda" if ON_GPU else "cpu")
        with tempfile.TemporaryDirectory() as folder:
            logger = TensorBoardLogger(folder)
            trainer = L.Trainer(devices=1, max_epochs=1, logger=logger, callbacks=[*added, turns], **quiet)
            trainer.fit(Products(width), itertools.repeat(batch))
    finally:
        turns.times.put(None)


def in_turns(rounds: int, width: int, samples: int, steps: int, *callbacks: type[L.Callback]) -> dict[str, list[float]]:
    """Each setup trains in a thread of its own, and only one at any time."""
    setups = {"nothing": [], **{callback.__name__: [callback()] for callback in callbacks}}
    turns = {name: Turns(steps) for name in setups}
    times: dict[str, list[float]] = {name: [] for name in setups}
    for name, added in setups.items():
        threading.Thread(target=fit, args=(width, samples, turns[name], added), daemon=True).start()
        turns[name].next_time()  # its warm-up
    for turn in range(rounds * TURNS):
        for name in sorted(setups, reverse=turn % 2 == 1):
            turns[name].go_on.put(True)
            times[name].append(turns[name].next_time())
    for each in turns.values():
        each.go_on.put(False)
        each.times.get()
    return {name: [round(mean, 4) for mean in block_means(each, rounds)] for name, each in times.items()}


def table(record: dict[str, Any]) -> str:
    lines = []
    for model in ("products", "trivial"):
        without = record[model]["nothing"]
        for name, added in list(record[model].items())[1:]:
            ratios = sorted(b / a for a, b in zip(without, added, strict=True))
            cost = statistics.median(b - a for a, b in zip(without, added, strict=True)) * 1e3
            outside = max(int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5), 0)  # the median's 95% interval
            ratio = f"{statistics.median(ratios):.3f} ({ratios[outside]:.3f} to {ratios[-1 - outside]:.3f})"
            lines.append([model, f"`{name}()`", f"{statistics.median(without):.2f}", f"{cost:.0f}", ratio])
    return markdown(["Model", "Added", "Step without, ms", "Cost, µs", "Ratio, with 95% interval"], lines, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5 if ON_GPU else 40)
    parser.add_argument("--output", type=Path, default=Path("runs/overhead.json"))
    arguments = parser.parse_args()
    record = {
        "environment": environment(),
        "products": in_turns(arguments.rounds, *((2048, 8192, 10) if ON_GPU else (384, 1024, 3)), L.Callback, FastPath),
        "trivial": in_turns(arguments.rounds, 8, 8, 40, L.Callback, ThroughputLogger),
    }
    save(record, arguments.output)
    print(table(record))


if __name__ == "__main__":
    main()
