"""The clock is replaced by one that the model and the loader advance, so no test depends on real time."""

import types

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_fastpath import FastPath, ThroughputLogger
from lightning_fastpath.integrations.throughput import batch_size
from lightning_fastpath.measure import timing
from tests.training import Scalars, Target, Task, batches, fit


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_a_step_covers_all_its_batches_and_neither_validation_nor_checkpoints(clock):
    class Timed(Task):
        def on_after_backward(self):
            clock.now += 0.030

        def validation_step(self, batch, batch_idx):
            clock.now += 5

        def val_dataloader(self):
            return batches([1])

        def on_save_checkpoint(self, checkpoint):
            clock.now += 7

    def slow_collate(batch):
        clock.now += 0.010
        return batch

    data = torch.utils.data.DataLoader(batches().dataset, batch_size=None, collate_fn=slow_collate)
    logger = Scalars()
    fit(
        Timed,
        data=data,
        callbacks=lambda: [ThroughputLogger(), ModelCheckpoint(every_n_train_steps=1)],
        logger=logger,
        accumulate_grad_batches=2,
        val_check_interval=3,
        enable_checkpointing=True,
        max_epochs=2,
    )
    for name, value in {"step_time_ms": 80, "data_wait_ms": 20, "samples_per_sec": 100}.items():
        assert logger.series(f"fastpath/{name}") == [(step, pytest.approx(value)) for step in range(8)]


def test_a_manual_step_ends_with_its_update(clock):
    class Manual(Task):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            clock.now += 0.010
            self.manual_backward(self.loss(*batch))
            if batch_idx % 2 == 0:
                self.optimizers().step()

    logger = Scalars()
    fit(Manual, logger=logger, callbacks=lambda: [ThroughputLogger()])
    times = logger.series("fastpath/step_time_ms")
    assert times == [(0, pytest.approx(10)), *((step, pytest.approx(20)) for step in (2, 4, 6))]


def test_every_step_reaches_tensorboard_and_a_second_logger(device):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board, other = TensorBoardLogger("logs"), Scalars()
    fit(Task, FastPath(backend="eager"), Target(device), logger=[board, other])
    events = EventAccumulator(board.log_dir).Reload()
    for name in ("step_time_ms", "samples_per_sec", "data_wait_ms", "peak_memory_gib"):
        scalars = events.Scalars(f"fastpath/{name}")
        assert (
            [scalar.step for scalar in scalars] == [step for step, _ in other.series(f"fastpath/{name}")] == [*range(8)]
        )
        assert all(scalar.value > 0 for scalar in scalars)


@pytest.mark.parametrize(
    ("throughput", "own", "rows"), [(False, False, 0), (True, True, 8), (ThroughputLogger(), False, 8)]
)
def test_a_step_is_logged_at_most_once(throughput, own, rows):
    logger, fastpath = Scalars(), FastPath(backend="eager", throughput=throughput)
    fit(Task, fastpath, logger=logger, callbacks=lambda: [ThroughputLogger()] * own)
    assert len(logger.series("fastpath/step_time_ms")) == rows


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ({"id": torch.tensor(1), "x": [torch.ones(3, 2)]}, 3),
        (["a", "b"], 2),
        (types.SimpleNamespace(x=torch.ones(5)), 5),
        (7, None),
    ],
)
def test_the_batch_size_is_found_in_nested_batches(batch, size):
    assert batch_size(batch) == size
