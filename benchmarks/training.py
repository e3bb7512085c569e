"""The fit of one peer on one workload, which a worker of the harness calls."""

from importlib import import_module
from pathlib import Path

import lightning as L

from benchmarks.batches import NewBatches, batches_of, warm_up_steps
from benchmarks.common import DEVICE
from benchmarks.everyday import EVERYDAY
from benchmarks.peers import PEERS
from benchmarks.projects import PROJECTS
from benchmarks.workloads import WORKLOADS
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.bench.target import load_function

_STEPS_TO_DYNAMIC_SHAPES = 12  # no more, since the A/B test that follows is close where no graph helps


def fit(stopwatch: Stopwatch, folder: str, workload: str, peer: str, peer_file: str | None) -> None:
    set_up = load_function(Path(peer_file), peer) if peer_file else PEERS[peer]
    L.seed_everything(0)
    with DEVICE:
        built = WORKLOADS[workload]()
    batches = batches_of(built, DEVICE)
    module, extra = set_up(built)
    stopwatch.warm_up_steps = warm_up_steps(built)
    if workload in EVERYDAY | PROJECTS:  # they are split or meet new sizes first, so they compile over many steps
        stopwatch.compiling_steps = stopwatch.warm_up_steps if built.recurs else _STEPS_TO_DYNAMIC_SHAPES
    if built.varies:
        stopwatch.round_steps = built.batches  # so that each peer's round has the same sizes
    if isinstance(batches, NewBatches):
        stopwatch.before_round = batches.start_round
    package = import_module("lightning.pytorch" if isinstance(module, L.LightningModule) else "pytorch_lightning")
    logger = package.loggers.TensorBoardLogger(folder)
    shared = {"precision": built.precision, "gradient_clip_val": built.clip, "logger": logger}
    trainer = package.Trainer(
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{**shared, **extra, "callbacks": [stopwatch, *extra.get("callbacks", [])]},
    )
    L.seed_everything(0)  # whatever a peer's set-up has drawn
    trainer.fit(module, batches)
