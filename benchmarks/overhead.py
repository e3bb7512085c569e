"""What FastPath costs where it has nothing to gain, and what logging the throughput costs in a step."""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from benchmarks.common import environment, markdown, now, save
from lightning_fastpath import FastPath, ThroughputLogger

ON_GPU = torch.cuda.is_available()


class Products(L.LightningModule):
    """Nothing but matrix products, which no compiler can improve, and an optimizer that is not fused."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(3)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(batch).float().square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(self.parameters(), lr=1e-6)


class Steady(L.Callback):
    """Times so many steps, once FastPath has warmed up."""

    def __init__(self, steps: int) -> None:
        self.steps, self.first = steps, None

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        step = trainer.global_step
        if self.first is None and step > 5 and all(getattr(each, "warmed_up", True) for each in trainer.callbacks):
            self._log_all(trainer)
            self.first, self.started = step, now()
        elif self.first is not None and step == self.first + self.steps:
            self._log_all(trainer)
            self.step_ms, trainer.should_stop = (now() - self.started) * 1e3 / self.steps, True

    def _log_all(self, trainer: L.Trainer) -> None:
        """So that the logging of just the timed steps is timed."""
        for callback in trainer.callbacks:
            if isinstance(callback, ThroughputLogger):
                callback._collect(trainer, wait=True)


def step_ms(width: int, samples: int, steps: int, callbacks: list[L.Callback]) -> float:
    batch, steady = torch.randn(samples, width, device="cuda" if ON_GPU else "cpu"), Steady(steps)
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with tempfile.TemporaryDirectory() as folder:
        logger = TensorBoardLogger(folder)
        trainer = L.Trainer(devices=1, max_epochs=1, logger=logger, callbacks=[*callbacks, steady], **quiet)
        trainer.fit(Products(width), itertools.repeat(batch))
    return steady.step_ms


def in_turns(rounds: int, sizes: tuple[int, int, int], *callbacks: type[L.Callback]) -> dict[str, list[float]]:
    setups = {"nothing": [], **{callback.__name__: [callback] for callback in callbacks}}
    times: dict[str, list[float]] = {name: [] for name in setups}
    for round_ in range(rounds):
        for name in sorted(setups, reverse=round_ % 2 == 1):
            times[name].append(step_ms(*sizes, [callback() for callback in setups[name]]))
    return times


def table(record: dict[str, Any]) -> str:
    lines = []
    for model in ("products", "trivial"):
        without = record[model]["nothing"]
        for name, added in list(record[model].items())[1:]:
            ratios = [b / a for a, b in zip(without, added, strict=True)]
            cost = statistics.median(b - a for a, b in zip(without, added, strict=True)) * 1e3
            spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
            lines.append([model, f"`{name}()`", f"{statistics.median(without):.2f}", f"{cost:.0f}", spread])
    return markdown(["Model", "Added", "Step without, ms", "Cost, µs", "Ratio, median and range"], lines, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/overhead.json"))
    arguments = parser.parse_args()
    record = {
        "environment": environment(),
        "products": in_turns(arguments.rounds, (2048, 8192, 40) if ON_GPU else (384, 1024, 30), FastPath),
        "trivial": in_turns(3 * arguments.rounds, (8, 8, 200), L.Callback, ThroughputLogger),
    }
    save(record, arguments.output)
    print(table(record))


if __name__ == "__main__":
    main()
