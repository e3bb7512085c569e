"""Times steps outside Trainer.fit, in turns with those inside it: other loops, validation and prediction."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

import lightning_fastpath
from benchmarks import training
from benchmarks.__main__ import table
from benchmarks.base import Batch, Workload
from benchmarks.batches import batches_of, warm_up_steps
from benchmarks.common import DEVICE
from benchmarks.suite import peer_job, run_and_save
from benchmarks.workloads import WORKLOADS
from lightning_fastpath.bench.rounds import Schedule
from lightning_fastpath.bench.stopwatch import Stopwatch
from lightning_fastpath.cli.arguments import at_least

_EVALUATION_WARM_UP = 96  # steps, with the early audits
_ENDLESS = 10**9


class _Done(Exception):
    pass


class Steps:
    """Calls the stopwatch as a Trainer would."""

    def __init__(self, stopwatch: Stopwatch, batches: Iterator[Batch]) -> None:
        self.batches, self._stopwatch = batches, stopwatch
        self._trainer = SimpleNamespace(
            callbacks=[], strategy=SimpleNamespace(root_device=DEVICE), train_dataloader=None
        )

    def start(self, accelerated: nn.Module | None = None) -> None:
        if accelerated is not None:
            from lightning_fastpath.plain_loop.accelerated import of

            self._trainer.callbacks.append(of(accelerated))
        self._stopwatch.on_train_start(self._trainer, SimpleNamespace(automatic_optimization=True))

    def step_ends(self, loss: Tensor, batch: Batch) -> None:
        self._stopwatch.on_train_batch_end(self._trainer, None, {"loss": loss}, batch, 0)
        if self._stopwatch.is_done:
            raise _Done


def _train(steps: Steps, built: Workload, loss_of: Callable[[Batch], Tensor], optimizer: Any, backward: Any) -> None:
    for batch in steps.batches:
        optimizer.zero_grad()
        backward(loss := loss_of(batch))
        if built.clip:
            nn.utils.clip_grad_norm_(built.module.parameters(), built.clip)
        optimizer.step()
        steps.step_ends(loss, batch)


def plain(steps: Steps, built: Workload, folder: str, is_fast: bool) -> None:
    task = built.module
    steps.start(lightning_fastpath.accelerate(task.model, wait_for_compiler=True) if is_fast else None)
    loss_of = torch.autocast(DEVICE.type, torch.bfloat16, "mixed" in built.precision)(task.loss)
    _train(steps, built, loss_of, task.configure_optimizers(), Tensor.backward)


def fabric(steps: Steps, built: Workload, folder: str, is_fast: bool) -> None:
    callbacks, task = [lightning_fastpath.FastPath(wait_for_compiler=True)] if is_fast else [], built.module
    made, model = L.Fabric(devices=1, precision=built.precision, callbacks=callbacks), task.model
    task.model, optimizer = made.setup(model, task.configure_optimizers())
    steps.start(model if is_fast else None)
    _train(steps, built, task.loss, optimizer, made.backward)


def hugging_face(steps: Steps, built: Workload, folder: str, is_fast: bool) -> None:
    """For a workload whose batches are the model's own arguments."""
    import transformers

    class Timed(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return steps.batches

        def training_step(self, model: nn.Module, inputs: Batch, *more: Any) -> Tensor:
            self.last = super().training_step(model, inputs, *more), inputs
            return self.last[0]

    class Ends(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps.step_ends(*trainer.last)

    arguments = transformers.TrainingArguments(
        folder, max_steps=_ENDLESS, bf16=True, use_cpu=DEVICE.type == "cpu", learning_rate=1e-4, save_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = Timed(model := built.module.model, arguments, callbacks=[Ends()])
    steps.start(lightning_fastpath.accelerate(model, wait_for_compiler=True) if is_fast else None)
    trainer.train()


def _evaluate(phase: str, steps: Steps, built: Workload, folder: str, is_fast: bool, length: int | None = None) -> None:
    """Only a pass that is known to be long is compiled."""

    class Ends(L.Callback):
        def on_validation_batch_end(self, trainer: Any, module: Any, loss: Tensor, batch: Batch, *_: Any) -> None:
            steps.step_ends(loss, batch)

        on_predict_batch_end = on_validation_batch_end

    task, plugins = built.module, [lightning_fastpath.FastPath(wait_for_compiler=True)] if is_fast else []
    type(task).validation_step = type(task).predict_step = lambda self, batch, batch_idx: self.loss(batch)
    arguments = {"limit_val_batches": length, "limit_predict_batches": length, "barebones": True}
    trainer = L.Trainer(devices=1, precision=built.precision, plugins=plugins, callbacks=[Ends()], **arguments)
    steps.start()
    getattr(trainer, phase)(task, steps.batches)


LOOPS = {
    "plain": plain,
    "fabric": fabric,
    "hugging-face": hugging_face,
    "validate": partial(_evaluate, "validate"),
    "predict": partial(_evaluate, "predict"),
    "long-validate": partial(_evaluate, "validate", length=_ENDLESS),
    "long-predict": partial(_evaluate, "predict", length=_ENDLESS),
}


def fit(stopwatch: Stopwatch, folder: str, workload: str, peer: str) -> None:
    if peer in ("eager", "fastpath"):
        training.fit(stopwatch, folder, workload, peer, None)
        return
    loop, _, kind = peer.rpartition("-")
    L.seed_everything(0)
    with DEVICE:
        built = WORKLOADS[workload]()
    stopwatch.warm_up_steps = max(warm_up_steps(built), _EVALUATION_WARM_UP * loop.endswith(("validate", "predict")))
    stopwatch.round_steps = built.batches if built.varies else stopwatch.round_steps
    with suppress(_Done):
        LOOPS[loop](Steps(stopwatch, batches_of(built, DEVICE)), built, folder, kind == "fastpath")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loops", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["gpt2"])
    add("--loops", nargs="+", choices=LOOPS, default=["plain", "fabric"], help="each runs in eager and with FastPath")
    add("--rounds", type=at_least(3), default=10)
    add("--output", type=Path, default=Path("runs/loops.json"))
    arguments = parser.parse_args()
    peers = ["eager", "fastpath", *(f"{loop}-{kind}" for loop in arguments.loops for kind in ("eager", "fastpath"))]
    jobs = [peer_job(__file__, workload, peer) for workload in arguments.workloads for peer in peers]
    print(table(run_and_save("loops", jobs, Schedule(arguments.rounds), arguments.output, len(peers))))


if __name__ == "__main__":
    main()
