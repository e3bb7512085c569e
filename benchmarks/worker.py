"""Times one peer on one workload. After warm-up it asks for the machine, and waits for a line on standard input."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.peers import PEERS, Unavailable
from benchmarks.workloads import WORKLOADS

WARM_UP_STEPS = 10
SETTLING_STEPS = 3
WINDOWS = 5
WINDOW_STEPS = {"sd": 6, "gpt2": 10, "tiny": 3}  # 30 for the others
PROFILED_STEPS = 2


class Stopwatch(L.Callback):
    def __init__(self, window: int, ready: Path, profile: bool) -> None:
        self.window, self.ready, self.profile = window, ready, profile
        self.first_timed = WARM_UP_STEPS + SETTLING_STEPS
        self.last_timed = self.first_timed + WINDOWS * window
        self.total_steps = self.last_timed + PROFILED_STEPS * profile
        self.steps = 0
        self.marks: list[float] = []
        self.losses: list[torch.Tensor] = []
        self.result: dict[str, Any] = {}

    def on_train_start(self, *_: Any) -> None:
        self.started = _now()

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, *_: Any) -> None:
        self.steps += 1
        if self.steps <= WARM_UP_STEPS:
            self.losses.append(outputs["loss"].clone())
        if self.steps == WARM_UP_STEPS:
            self.result["warm_up_s"] = _now() - self.started
            self.result["warm_up_losses"] = [loss.item() for loss in self.losses]
            self.result["warm_up_reserved_gib"] = _peak_reserved_gib()
            self.ready.touch()
            sys.stdin.readline()
        if self.first_timed <= self.steps <= self.last_timed and (self.steps - self.first_timed) % self.window == 0:
            self.marks.append(_now())
        if self.steps == self.last_timed:
            windows = [(end - start) * 1e3 / self.window for start, end in itertools.pairwise(self.marks)]
            self.result.update(
                step_ms=statistics.median(windows), windows_ms=windows, reserved_gib=_peak_reserved_gib()
            )
            if self.profile:
                self.profiler = torch.profiler.profile()
                self.profiler.start()
        elif self.steps == self.total_steps:
            _now()
            self.profiler.stop()
            kernels = [
                event
                for event in self.profiler.key_averages()
                if event.device_type.name == "CUDA" and not event.is_user_annotation
            ]
            rows = [(e.device_time_total / 1e3 / PROFILED_STEPS, e.count / PROFILED_STEPS, e.key) for e in kernels]
            self.result["kernels"] = [{"ms": ms, "calls": n, "name": key} for ms, n, key in sorted(rows, reverse=True)]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_reserved_gib() -> float | None:
    """The peak since the last call."""
    if not torch.cuda.is_available():
        return None
    peak = torch.cuda.max_memory_reserved() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return peak


def environment() -> dict[str, Any]:
    found = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"}
    found |= {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version(), "python": sys.version.split()[0]}
    for package in ("triton", "lightning", "diffusers", "transformers", "vit-pytorch"):
        found[package] = next((each.version for each in metadata.distributions(name=package)), None)
    return found


def measure(workload_name: str, peer: str, ready: Path, profile: bool) -> dict[str, Any]:
    L.seed_everything(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        workload = WORKLOADS[workload_name]()
        batches = [workload.make_batch() for _ in range(4)]  # on the device, so that no loader is timed
    try:
        module, extra = PEERS[peer](workload)
    except Unavailable as reason:
        return {"error": str(reason)}
    stopwatch = Stopwatch(WINDOW_STEPS.get(workload_name, 30), ready, profile)
    with tempfile.TemporaryDirectory() as logs:
        trainer = L.Trainer(
            precision="bf16-mixed",
            devices=1,
            max_epochs=1,
            logger=TensorBoardLogger(logs),
            callbacks=[stopwatch, *extra.pop("callbacks", [])],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **extra,
        )
        trainer.fit(module, itertools.islice(itertools.cycle(batches), stopwatch.total_steps))
    for plugin in extra.get("plugins", ()):
        stopwatch.result["report"] = plugin.report().to_dict()
    return {**stopwatch.result, "environment": environment()}


if __name__ == "__main__":
    name, peer, folder, *flags = sys.argv[1:]
    result = measure(name, peer, Path(folder, "ready"), "--profile" in flags)
    Path(folder, "result.json").write_text(json.dumps(result))
