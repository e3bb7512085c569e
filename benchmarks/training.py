"""The fit of one peer on one workload, which a worker of the harness calls."""

import itertools
from pathlib import Path

import lightning as L
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.common import DEVICE
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.bench.target import load_function

WARM_UP_PASSES = 5  # over batches whose sizes vary, so that graphs for each are in place


def fit(stopwatch: Stopwatch, folder: str, workload: str, peer: str, peer_file: str | None) -> None:
    set_up = load_function(Path(peer_file), peer) if peer_file else PEERS[peer]
    L.seed_everything(0)
    with DEVICE:
        built = WORKLOADS[workload]()
        batches = [built.make_batch() for _ in range(built.batches)]  # on the device, so that no loader is timed
    module, extra = set_up(built)
    stopwatch.warm_up_steps = len(batches) * (WARM_UP_PASSES if built.varies else 1)
    if built.varies:
        stopwatch.round_steps = len(batches)  # so that every round has the same sizes
    shared = {"precision": "bf16-mixed", "gradient_clip_val": built.clip, "logger": TensorBoardLogger(folder)}
    trainer = L.Trainer(
        devices=1,
        max_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{**shared, **extra, "callbacks": [stopwatch, *extra.get("callbacks", [])]},
    )
    trainer.fit(module, itertools.cycle(batches))
