"""The fit of one peer on one workload, which a worker of the harness calls."""

import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import lightning as L

from benchmarks.base import Batch, Workload
from benchmarks.batches import NewBatches, batches_of, warm_up_steps
from benchmarks.common import DEVICE
from benchmarks.everyday import EVERYDAY
from benchmarks.peers import PEERS, Setup
from benchmarks.projects import PROJECTS
from benchmarks.workloads import WORKLOADS
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.bench.target import load_function

_STEPS_TO_DYNAMIC_SHAPES = 12  # no more, since the A/B test that follows is close where no graph helps
_PAUSE_SECONDS = 0.1
_STEPS_TO_FINAL_TIER = 100_000  # at most


def set_up(
    workload: str, peer: Callable[[Workload], Setup], folder: str, timer: Any, **arguments: Any
) -> tuple[Workload, Any, Any, Iterator[Batch]]:
    """The workload, a Trainer, and the module and batches to give it."""
    L.seed_everything(0)
    with DEVICE:
        built = WORKLOADS[workload]()
    batches = batches_of(built, DEVICE)
    module, extra = peer(built)
    package = import_module("lightning.pytorch" if isinstance(module, L.LightningModule) else "pytorch_lightning")
    logger = package.loggers.TensorBoardLogger(folder)
    shared = {"precision": built.precision, "gradient_clip_val": built.clip, "logger": logger, **arguments}
    trainer = package.Trainer(
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{**shared, **extra, "callbacks": [timer, *extra.get("callbacks", [])]},
    )
    L.seed_everything(0)  # whatever a peer's set-up has drawn
    return built, trainer, module, batches


def _waits_for_workers(plugin: Any) -> bool:
    """It pauses, so that its first tier does not keep the device from the peers that compile beside it."""
    time.sleep(_PAUSE_SECONDS)
    session = plugin._fit.session
    return not (session.is_testing or session.warmed_up)


def fit(stopwatch: Stopwatch, folder: str, workload: str, peer: str, peer_file: str | None) -> None:
    function = load_function(Path(peer_file), peer) if peer_file else PEERS[peer]
    built, trainer, module, batches = set_up(workload, function, folder, stopwatch)
    stopwatch.warm_up_steps = warm_up_steps(built)
    if built.varies or workload in EVERYDAY | PROJECTS:  # they meet new sizes or are split first, over many steps
        stopwatch.compiling_steps = stopwatch.warm_up_steps if built.recurs else _STEPS_TO_DYNAMIC_SHAPES
    if peer in ("fastpath-two-tiers", "fastpath-workers"):
        stopwatch.spare_steps = _STEPS_TO_FINAL_TIER
    if peer == "fastpath-workers":
        stopwatch.is_compiling = _waits_for_workers
    if built.varies:
        stopwatch.round_steps = stopwatch.profiled_steps = built.batches  # so that each has the same sizes
    if isinstance(batches, NewBatches):
        stopwatch.before_round = batches.start_round
    trainer.fit(module, batches)
