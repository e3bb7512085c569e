"""Times one peer on one workload. After warm-up it asks for the machine, and waits for a line on standard input."""

import itertools
import json
import math
import statistics
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.common import environment, now
from benchmarks.peers import PEERS, Unavailable
from benchmarks.workloads import WORKLOADS
from lightning_fastpath import FastPath

WARM_UP_STEPS = 4
WARM_UP_PASSES = 5  # over batches whose sizes vary, so that graphs for each are in place
SETTLING_STEPS = 10
WINDOWS = 5
WINDOW_SECONDS = 0.5
PROFILED_STEPS = 2


class Stopwatch(L.Callback):
    """Resumes its script after every step."""

    def __init__(self, folder: Path, profile: bool, warm_up_steps: int) -> None:
        self._folder, self._fastpath = folder, None
        self._script = self._run(profile, warm_up_steps)

    def on_train_start(self, trainer: L.Trainer, *_: Any) -> None:
        self._fastpath = next((each for each in trainer.callbacks if isinstance(each, FastPath)), None)
        next(self._script)

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, *_: Any) -> None:
        try:
            self._script.send(outputs["loss"])
        except StopIteration:
            trainer.should_stop = True

    def _run(self, profile: bool, warm_up_steps: int) -> Generator:
        started, losses = now(), []
        for _ in range(warm_up_steps):
            losses.append((yield).item())
        compiled = now()
        (self._folder / "ready").touch()
        sys.stdin.readline()
        resumed = now()
        while self._fastpath and not self._fastpath.warmed_up:  # it times itself against eager, and needs the machine
            yield
        result = {"warm_up_s": compiled - started + now() - resumed, "compiling_span": (started, compiled)}

        steps = math.ceil(WINDOW_SECONDS * 1e3 / (yield from _milliseconds_a_step(SETTLING_STEPS)))
        result.update(warm_up_losses=losses, warm_up_reserved_gib=_peak_reserved_gib())
        windows = []
        for _ in range(WINDOWS):
            windows.append((yield from _milliseconds_a_step(steps)))
        result.update(step_ms=statistics.median(windows), windows_ms=windows, window_steps=steps)
        result["reserved_gib"] = _peak_reserved_gib()
        if profile:
            with torch.profiler.profile() as profiler:
                yield from _milliseconds_a_step(PROFILED_STEPS)
            kernels = [e for e in profiler.key_averages() if e.device_type.name == "CUDA" and not e.is_user_annotation]
            rows = [(e.device_time_total / 1e3 / PROFILED_STEPS, e.count / PROFILED_STEPS, e.key) for e in kernels]
            result["kernels"] = [{"ms": ms, "calls": n, "name": key} for ms, n, key in sorted(rows, reverse=True)]
        if self._fastpath:
            result["report"] = self._fastpath.report().to_dict()
        save(self._folder, {**result, "environment": environment()})


def save(folder: Path, result: dict[str, Any]) -> None:
    (folder / "partial.json").write_text(json.dumps(result))
    (folder / "partial.json").rename(folder / "result.json")


def _milliseconds_a_step(steps: int) -> Generator[None, Any, float]:
    started = now()
    for _ in range(steps):
        yield
    return (now() - started) * 1e3 / steps


def _peak_reserved_gib() -> float | None:
    """The peak since the last call."""
    if not torch.cuda.is_available():
        return None
    peak = torch.cuda.max_memory_reserved() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return peak


def measure(workload_name: str, peer: str, folder: Path, profile: bool) -> None:
    L.seed_everything(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        workload = WORKLOADS[workload_name]()
        batches = [workload.make_batch() for _ in range(workload.batches)]  # on the device, so that no loader is timed
    try:
        module, extra = PEERS[peer](workload)
    except Unavailable as reason:
        save(folder, {"error": str(reason)})
        return
    trainer = L.Trainer(
        precision="bf16-mixed",
        devices=1,
        max_epochs=1,
        logger=TensorBoardLogger(folder),
        callbacks=[
            Stopwatch(folder, profile, WARM_UP_PASSES * workload.batches if workload.varies else WARM_UP_STEPS),
            *extra.pop("callbacks", []),
        ],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"gradient_clip_val": workload.clip, **extra},
    )
    trainer.fit(module, itertools.cycle(batches))


if __name__ == "__main__":
    name, peer, folder, *flags = sys.argv[1:]
    measure(name, peer, Path(folder), "--profile" in flags)
