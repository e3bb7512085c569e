"""``self.log`` skips a move that would change nothing, and logs the same values."""

import copy
import inspect
import warnings
from collections import Counter

import lightning as L
import pytest
import torch
from lightning.pytorch.core import module
from lightning.pytorch.trainer.connectors.logger_connector import result
from torchmetrics import Accuracy, CatMetric, MeanMetric

from lightning_fastpath import FastPath
from lightning_fastpath.core.patching import Interceptor
from lightning_fastpath.integrations.lightning import internals
from tests.training import QUIET, Scalars, Target, Task, batches, fit, prepare_target


class Logging(Task):
    def __init__(self):
        super().__init__()
        self.mean, self.all = MeanMetric(), CatMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean(batch[1])
        self.log("step_alone", batch[1].sum())
        self.log("both", batch[1].mean(), on_epoch=True, batch_size=batch_idx + 1)
        self.log("largest", batch[1].max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("number", batch_idx / 2)
        self.log("metric", self.mean, on_epoch=True)
        self.all(batch[1].sum())
        self.log("listed", self.all, on_step=True)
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
    assert moved.count("metric") <= 3 and moved.count("listed") >= 16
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


class Moving(MeanMetric):
    def _apply(self, fn):
        return super()._apply(fn)


def on_meta(name):
    return lambda metric: setattr(metric, name, torch.zeros((), device="meta"))


@pytest.mark.parametrize(
    "change",
    [
        *map(on_meta, ["weight", "_forward_cache", "_computed"]),
        lambda metric: metric._defaults.update(weight=torch.zeros((), device="meta")),
        lambda metric: metric.set_dtype(torch.float64),
        lambda metric: metric.add_module("inner", Accuracy("binary")),
        lambda metric: metric.register_buffer("table", torch.zeros(2)),
        lambda metric: metric.add_state("seen", []),
        lambda metric: setattr(metric, "__class__", Moving),
    ],
)
def test_a_metric_that_a_move_might_change_gets_it(change):
    kept, cpu = internals.training_results(logged(None, "cpu")[1])["training_step.metric"], torch.device("cpu")
    assert internals.is_result_on(kept, cpu) and not internals.is_result_on(kept, torch.device("meta"))
    change(kept.value)
    assert not internals.is_result_on(kept, cpu)


class Evaluated(Logging):
    def __init__(self):
        super().__init__()
        self.accuracy = Accuracy("binary")

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self.net(batch[0]), batch[1] > 0)
        self.log_dict({"accuracy": self.accuracy, "target": batch[1].mean()})

    test_step = validation_step

    def val_dataloader(self):
        return batches((4,) * 12)

    test_dataloader = val_dataloader


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
def test_evaluation_is_spared_too_and_each_signature_is_read_once(stage, monkeypatch):
    prepare_target("simulated", monkeypatch)
    calls, move, read = Counter(), result._ResultMetric.to, inspect.getfullargspec
    monkeypatch.setattr(
        result._ResultMetric, "to", lambda self, *args: calls.update([self.meta.name]) or move(self, *args)
    )
    monkeypatch.setattr(inspect, "getfullargspec", lambda hook: calls.update([hook.__name__]) or read(hook))

    def run(*plugins):
        calls.clear()
        torch.manual_seed(0)
        trainer = L.Trainer(**QUIET, accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, plugins=list(plugins))
        trainer.fit(Evaluated(), batches()) if stage == "fit" else getattr(trainer, stage)(Evaluated(), verbose=False)
        return {name: trainer.callback_metrics[name].item() for name in ("accuracy", "target")}, calls.copy()

    check = module.is_param_in_hook_signature
    (expected, eager), (actual, fast) = run(), run(FastPath(backend="eager"))
    assert actual == expected and module.is_param_in_hook_signature is check
    assert all(fast[name] <= eager[name] - 10 for name in ("accuracy", "target", "validation_step")), (fast, eager)
    assert stage != "fit" or fast["training_step"] < 10 < 50 < eager["training_step"]


def test_a_step_that_is_replaced_in_the_run_is_called_by_its_own_signature():
    class Changing(Task):
        def without_index(self, batch):
            self.log("loss", loss := self.loss(*batch))
            return loss

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                self.training_step = self.without_index

    run = fit(Changing, FastPath(backend="eager"))
    assert len(run.model.losses) == 5 and run.trainer.global_step == 8


def test_a_step_that_the_user_has_compiled_gets_no_new_warning():
    class Compiled(Task):
        @torch.compile(backend="eager")
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(*batch))
            return loss

    def messages(*plugins):
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = L.Trainer(**QUIET, accelerator="cpu", max_steps=3, plugins=list(plugins))
            trainer.fit(Compiled(), batches())
        return {str(each.message) for each in caught if "Dynamo" in str(each.message)}

    assert messages(FastPath(backend="eager")) <= messages()


@pytest.mark.parametrize("on_step", [True, False])
def test_a_value_for_the_bar_is_named_if_each_step_reads_it(on_step, monkeypatch):
    class Shown(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("shown", loss, prog_bar=True, on_step=on_step, on_epoch=not on_step)
            return loss

    reads, read = [], result.convert_tensors_to_scalars
    monkeypatch.setattr(result, "convert_tensors_to_scalars", lambda value: reads.append(value) or read(value))
    assert not fit(Shown, FastPath(backend="eager")).cause("wait for the device")  # a CPU has no such wait
    assert (len(reads) >= 8) == on_step
    run = fit(Shown, FastPath(backend="eager"), prepare_target("simulated", monkeypatch))
    assert ("'shown'" in run.cause("wait for the device")) == on_step
