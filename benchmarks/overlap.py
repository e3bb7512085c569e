"""How much of DDP's communication hides behind the backward pass. One GPU, with a link that is emulated."""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed import GradBucket

from benchmarks.common import environment, markdown, save
from benchmarks.workloads import WORKLOADS
from lightning_fastpath import FastPath

WARM_UP_STEPS, WINDOW_STEPS, WINDOWS = 6, 4, 3
PEERS = {"eager": None, "fastpath": {}, "fastpath, no graph": {"cuda_graphs": False}}


class Link(L.Callback):
    """Holds each bucket back on a side stream, for its bytes at a given rate. Times the steps with and without."""

    def __init__(self, bytes_per_second: float) -> None:
        self.stream, self.is_slow = torch.cuda.Stream(priority=-1), False
        self.cycles_per_byte = _cycles_per_second() / bytes_per_second
        self.windows: dict[bool, list[float]] = {False: [], True: []}
        self.started = 0.0

    def on_fit_start(self, trainer: L.Trainer, _: Any) -> None:
        trainer.model.register_comm_hook(None, self.send)

    def send(self, _: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        future = torch.futures.Future(devices=[bucket.buffer().device])
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(int(bucket.buffer().nbytes * self.cycles_per_byte) if self.is_slow else 1)
            future.set_result(bucket.buffer())
        return future

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        timed = trainer.global_step - WARM_UP_STEPS
        if timed >= 0 and timed % WINDOW_STEPS == 0:
            torch.cuda.synchronize()
            if timed:
                self.windows[self.is_slow].append((time.perf_counter() - self.started) * 1e3 / WINDOW_STEPS)
            self.is_slow, self.started = not self.is_slow, time.perf_counter()


def _cycles_per_second() -> float:
    cycles, (start, end) = 100_000_000, (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)  # which brings the clock up to speed
    start.record(), torch.cuda._sleep(cycles), end.record()
    end.synchronize()
    return cycles / start.elapsed_time(end) * 1e3


def measure(name: str, peer: str, backend: str, bytes_per_second: float) -> dict[str, Any]:
    with torch.device("cuda"):
        workload = WORKLOADS[name]()
        batch = workload.make_batch()
    link = Link(bytes_per_second)
    plugins = (
        [] if PEERS[peer] is None else [FastPath(backend=backend, strict=True, wait_for_compiler=True, **PEERS[peer])]
    )
    L.Trainer(
        precision="bf16-mixed",
        devices=1,
        strategy=DDPStrategy(gradient_as_bucket_view=True),
        max_steps=WARM_UP_STEPS + 2 * WINDOWS * WINDOW_STEPS,
        plugins=plugins,
        callbacks=[link],
        barebones=True,
    ).fit(workload.module, itertools.repeat(batch))
    sent = sum(parameter.nbytes for parameter in workload.module.parameters() if parameter.requires_grad)
    free, slow = (statistics.median(link.windows[is_slow]) for is_slow in (False, True))
    return {"peer": peer, "free_ms": free, "slow_ms": slow, "link_ms": sent / bytes_per_second * 1e3}


def table(record: dict[str, Any]) -> str:
    lines = []
    for row in record["results"]:
        times = (row["free_ms"], row["slow_ms"], row["slow_ms"] - row["free_ms"], row["link_ms"])
        lines.append([row["peer"], *(f"{each:.1f}" for each in times)])
    return markdown(["Peer", "Step with a free link, ms", "With the slow one, ms", "Added, ms", "Link busy, ms"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--backend", default="eager", help="FastPath's. The default needs no time to compile.")
    parser.add_argument("--gigabytes-per-second", type=float, default=75)
    parser.add_argument("--output", type=Path, default=Path("runs/overlap.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    rate = arguments.gigabytes_per_second * 1e9
    record = {"workload": arguments.workload, "backend": arguments.backend, "environment": environment()}
    record["results"] = [measure(arguments.workload, peer, arguments.backend, rate) for peer in PEERS]
    save(record, arguments.output)
    print(table(record))


if __name__ == "__main__":
    main()
