"""The clock is replaced by one that the model and the loader advance, so no test depends on real time."""

import types
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_fastpath import FastPath, ThroughputLogger
from lightning_fastpath.integrations.lightning import loggers
from lightning_fastpath.metrics.batches import load_of
from lightning_fastpath.metrics.flops import peak_tflops
from tests.training import Scalars, Target, Task, batches, fit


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
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    board, other = TensorBoardLogger("logs"), Scalars()
    fit(Task, FastPath(backend="eager"), Target(device), logger=[board, other])
    events = EventAccumulator(board.log_dir).Reload()
    for name in ("step_time_ms", "samples_per_sec", "data_wait_ms", "peak_memory_gib"):
        scalars = events.Scalars(f"fastpath/{name}")
        assert (
            [scalar.step for scalar in scalars] == [step for step, _ in other.series(f"fastpath/{name}")] == [*range(8)]
        )
        assert all(scalar.value > 0 for scalar in scalars)
    (file,) = Path(board.log_dir).glob("events.*")
    tags = [[value.tag for value in event.summary.value] for event in EventFileLoader(str(file)).Load()]
    assert sum("fastpath/step_time_ms" in each and "fastpath/data_wait_ms" in each for each in tags) == 8  # one a step


@pytest.mark.parametrize(("steps", "queued"), [(10, 10), (11, 0)])
def test_a_burst_of_steps_goes_past_tensorboards_queue_and_between_the_users_events(monkeypatch, steps, queued):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = TensorBoardLogger("logs", default_hp_metric=False)
    writer, added = board.experiment.file_writer, []
    monkeypatch.setattr(writer, "add_event", partial(lambda add, *args: added.append(add(*args)), writer.add_event))
    board.experiment.add_text("before", "x" * 100_000, 0)
    loggers.log_scalars(board, [(step, {"a": step / 2, "b": 3}) for step in range(steps)])
    board.log_metrics({"after": 1.0}, 7)
    board.finalize("success")
    events = EventAccumulator(board.log_dir).Reload()
    assert [(each.step, each.value) for each in events.Scalars("a")] == [(step, step / 2) for step in range(steps)]
    assert len(events.Scalars("b")) == steps and events.Scalars("after") and events.Tensors("before/text_summary")
    assert len(added) == queued + 2


def test_a_second_fit_reaches_the_tensorboard_logger_that_the_first_has_closed():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = TensorBoardLogger("logs", default_hp_metric=False)
    for _ in range(2):
        assert not fit(Task, FastPath(backend="eager"), logger=board).warnings
    assert len(EventAccumulator(board.log_dir).Reload().Scalars("fastpath/step_time_ms")) == 16


def test_a_loggers_prefix_is_kept():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = TensorBoardLogger("logs", prefix="run")
    fit(Task, FastPath(backend="eager"), logger=board)
    assert len(EventAccumulator(board.log_dir).Reload().Scalars("run-fastpath/step_time_ms")) == 8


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
    assert load_of(batch).samples == size


def test_a_batch_of_graphs_counts_its_graphs():
    data = pytest.importorskip("torch_geometric.data")
    graph = data.Data(x=torch.ones(5, 2), edge_index=torch.zeros(2, 7, dtype=torch.long))
    assert load_of(data.Batch.from_data_list([graph] * 3))[:2] == (3, None)


class Words(Task):
    """Two products forward and four backward, each of 2 x 8 x 8 operations for a token."""

    def __init__(self, clock):
        super().__init__(nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8), nn.Linear(8, 8)))
        self.tick = lambda: setattr(clock, "now", clock.now + 0.010)

    def training_step(self, batch, batch_idx):
        self.tick()
        return self.net(batch["input_ids"]).square().mean()


@pytest.mark.parametrize("fast", [False, True])
def test_tokens_and_mfu_cover_a_whole_step_and_mfu_is_left_out_for_other_shapes(clock, device, fast):
    lengths = [6] * 8 + [7] * 2
    data = [{"input_ids": torch.zeros(3, n, dtype=torch.long), "weights": torch.ones(3)} for n in lengths]
    logger, meter = Scalars(), ThroughputLogger(peak_tflops=1e-6)
    run = fit(
        lambda: Words(clock),
        FastPath(backend="eager", throughput=meter) if fast else None,
        Target(device, graphs=device == "cuda"),
        data=torch.utils.data.DataLoader(data, batch_size=None),
        callbacks=lambda: [] if fast else [meter],
        logger=logger,
        accumulate_grad_batches=2,
    )
    seconds = [milliseconds / 1e3 for _, milliseconds in logger.series("fastpath/step_time_ms")]
    tokens = [rate * time for (_, rate), time in zip(logger.series("fastpath/tokens_per_sec"), seconds, strict=True)]
    assert tokens == pytest.approx([36] * 4 + [42])
    flops = [share * 1e6 * time for (_, share), time in zip(logger.series("fastpath/mfu"), seconds, strict=False)]
    assert flops == pytest.approx([36 * 6 * 2 * 8 * 8] * 4)
    if fast:
        assert run.region()["fast_calls"] > 0


def test_two_optimizers_make_one_step(clock):
    class Pair(Task):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net.stem, self.net.head)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                clock.now += 0.010
                self.manual_backward(self.loss(*batch))
                optimizer.step()

    logger = Scalars()
    fit(Pair, logger=logger, callbacks=lambda: [ThroughputLogger()])
    assert logger.series("fastpath/samples_per_sec") == [(step, pytest.approx(200)) for step in range(8)]


def test_neither_a_failing_logger_nor_an_odd_batch_stops_a_run():
    class Refusing(Scalars):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    class Odd(dict):
        def values(self):
            raise NotImplementedError

    logger = Scalars()
    run = fit(Task, logger=[Refusing(), logger], callbacks=lambda: [ThroughputLogger()])
    assert len(logger.series("fastpath/step_time_ms")) == 8
    assert len(run.warnings) == 1 and "disk full" in run.warnings[0]
    assert load_of(Odd(x=torch.ones(2))).samples is None


@pytest.mark.parametrize(("card", "peak"), [("NVIDIA H100 PCIe", 756.5), ("NVIDIA A100-SXM4-80GB", 312), ("L40", None)])
def test_a_cards_peak_is_known_by_whole_words(monkeypatch, card, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    assert peak_tflops(torch.device("cuda")) == peak
