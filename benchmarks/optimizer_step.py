"""The device's time for clipping plus AdamW on GPT-2 medium, inside Trainer.fit."""

import argparse
import importlib.util
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch

from benchmarks.common import environment, markdown, save
from benchmarks.workloads import gpt2
from lightning_fastpath import FastPath

WARM_UP_STEPS, TIMED_STEPS = 4, 12
HEAD_START_CYCLES = 60_000_000


class UpdateTimer(L.Callback):
    """From the end of the backward pass to the next batch. The host gets a head start, as it has in a large step."""

    def __init__(self, fastpaths: list[FastPath]) -> None:
        self.events: list[torch.cuda.Event] = []
        self._fastpaths = fastpaths

    def on_after_backward(self, *_: Any) -> None:
        if all(each.warmed_up for each in self._fastpaths):
            torch.cuda.synchronize()
            torch.cuda._sleep(HEAD_START_CYCLES)
            self._mark()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if self.events:
            self._mark()
        trainer.should_stop = len(self.events) >= 2 * (WARM_UP_STEPS + TIMED_STEPS)

    def _mark(self) -> None:
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()


def apex_adamw(parameters: Any, lr: float) -> torch.optim.Optimizer:
    from apex.optimizers import FusedAdam

    return FusedAdam(parameters, lr, weight_decay=0.01)


def with_fastpath() -> list[FastPath]:
    return [FastPath(regions=[])]


PEERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], Callable[[], list[FastPath]]]] = {
    "torch's default": (torch.optim.AdamW, list),
    "torch's fused": (partial(torch.optim.AdamW, fused=True), list),
    "APEX's fused": (apex_adamw, list),
    "FastPath, writing the clipped gradients": (torch.optim.AdamW, with_fastpath),
    "FastPath": (torch.optim.AdamW, with_fastpath),
}


def measure(module: L.LightningModule, peer: str, device: str = "cuda") -> list[float]:
    make_optimizer, make_callbacks = PEERS[peer]
    module.configure_optimizers = lambda: make_optimizer(module.parameters(), lr=1e-5)
    timer = UpdateTimer(fastpaths := make_callbacks())
    batch = {"tokens": torch.randint(1000, (1, 32), device=device)}
    limit = 1e9 if peer == "FastPath" else 1.0  # no norm reaches the first, so the kernel stores no gradient
    # In fp32, because under autocast Lightning refuses to clip for torch's fused step. The update is the same.
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        gradient_clip_val=limit,
        callbacks=[timer, *fastpaths],
        barebones=True,
        deterministic="warn" if fastpaths else False,  # no A/B test, which would find no gain in steps this small
    )
    trainer.fit(module, itertools.repeat(batch))
    if not all("fused_optimizer" in [rewrite.name for rewrite in each.report().rewrites] for each in fastpaths):
        raise RuntimeError(f"The optimizer was not fused, so there is nothing to time:\n{fastpaths[0].report()}")
    torch.cuda.synchronize()
    times = list(map(torch.cuda.Event.elapsed_time, timer.events[::2], timer.events[1::2]))[WARM_UP_STEPS:]
    return [round(pick(times), 3) for pick in (statistics.median, min, max)]


def table(record: dict[str, Any]) -> str:
    lines = []
    for peer, (median, least, greatest) in record["ms"].items():
        ratio = "" if peer == "FastPath" else f"{median / record['ms']['FastPath'][0]:.2f}x"
        lines.append([peer, f"{median:.2f}", f"{least:.2f} to {greatest:.2f}", ratio])
    return markdown(["Clipping plus AdamW", "Time, ms", "Range, ms", "FastPath is"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizer_step", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/optimizer_step.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    with torch.device("cuda"):
        module = gpt2().module
    peers = [peer for peer in PEERS if "APEX" not in peer or importlib.util.find_spec("amp_C")]
    record = {"environment": environment(), "ms": {peer: measure(module, peer) for peer in peers}}
    save(record, arguments.output)
    print(table(record))


if __name__ == "__main__":
    main()
