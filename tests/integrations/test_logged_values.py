"""``self.log`` skips a move that would change nothing, and logs the same values."""

import copy

import pytest
import torch
from lightning.pytorch.trainer.connectors.logger_connector import result
from torchmetrics import MeanMetric

from lightning_fastpath import FastPath
from lightning_fastpath.core.patching import Interceptor
from lightning_fastpath.integrations.lightning import internals
from tests.training import Scalars, Target, Task, fit


class Logging(Task):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean(batch[1])
        self.log("step_alone", batch[1].sum())
        self.log("both", batch[1].mean(), on_epoch=True, batch_size=batch_idx + 1)
        self.log("largest", batch[1].max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("number", batch_idx / 2)
        self.log("metric", self.mean, on_epoch=True)
        self.log("moving", batch[1].min().cpu() if batch_idx % 3 else batch[1].min(), on_epoch=True)
        if batch_idx > 4:
            self.log("late", batch[1].std())
        return loss


def logged(fastpath, device, model=Logging):
    logger = Scalars()
    return logger.rows, fit(model, fastpath, Target(device), logger=logger, log_every_n_steps=1, max_epochs=2).trainer


def test_the_values_are_the_same_and_most_moves_are_gone(device, monkeypatch):
    moved, move = [], result._ResultMetric.to
    monkeypatch.setattr(
        result._ResultMetric, "to", lambda self, *args: moved.append(self.meta.name) or move(self, *args)
    )
    expected, _ = logged(None, device)
    in_eager = moved.count("both")
    moved.clear()
    actual, trainer = logged(FastPath(backend="eager", throughput=False), device)
    assert actual == expected and len(actual) == 18
    assert in_eager >= 16 and moved.count("both") <= 3 and moved.count("late") <= 3
    assert not any("to" in vars(each) for each in internals.training_results(trainer).values())


@pytest.mark.parametrize("name", ["value", "cumulated_batch_size", "_forward_cache", "_computed"])
def test_any_tensor_on_another_device_asks_for_the_move(name):
    both, cpu = internals.training_results(logged(None, "cpu")[1])["training_step.both"], torch.device("cpu")
    assert internals.is_result_on(both, cpu) and not internals.is_result_on(both, torch.device("meta"))
    setattr(both, name, torch.zeros((), device="meta"))
    assert not internals.is_result_on(both, cpu)


def test_a_copy_of_a_result_moves_itself():
    class Copying(Logging):
        def on_train_epoch_end(self):
            self.kept = internals.training_results(self.trainer)["training_step.both"]
            assert isinstance(self.kept.to, Interceptor)
            self.copies = [copy.deepcopy(self.kept, {id(self.kept.meta): self.kept.meta}).to("meta")]

    model = fit(Copying, FastPath(backend="eager"), logger=Scalars()).model
    assert model.copies[0].value.is_meta and model.kept.value.is_cpu
