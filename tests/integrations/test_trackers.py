"""The real clients of W&B and MLflow, which write to a local folder."""

import csv
import json
import pickle
from collections import Counter
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from lightning_fastpath import FastPath, ThroughputLogger
from tests.training import Task, batches, fit

TIME = "fastpath/step_time_ms"


class Timed(Task):
    """Step n takes n + 1 ms."""

    def __init__(self, clock, log):
        super().__init__()
        self.tick, self.write = lambda seconds: setattr(clock, "now", clock.now + seconds), log

    def training_step(self, batch, batch_idx):
        self.write(self)
        self.tick((batch_idx + 1) / 1e3)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", 1.0, on_step=True, on_epoch=False)


def through_lightning(module):
    module.log("own", float(module.global_step))


def at_its_own_step(module):
    module.logger.experiment.log({"own": module.global_step}, step=module.global_step)


def nothing(module):
    pass


def train(clock, log, logger, meter=True, **arguments):
    run = fit(lambda: Timed(clock, log), logger=logger, callbacks=lambda: [ThroughputLogger()] * meter, **arguments)
    assert not run.warnings


def count_calls(monkeypatch, cls, *names):
    calls = Counter()
    for name in names:

        def counted(*args, name=name, method=getattr(cls, name), **kwargs):  # noqa: B008
            calls[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(cls, name, counted)
    return calls


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield (wandb := pytest.importorskip("wandb"))
    wandb.teardown()


def history(logger):
    """The rows that `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(logger.experiment.dir).parent.glob("*.wandb")
    logger.experiment.finish()
    data, rows = file.read_bytes()[7:], []  # each record too has a header of 7 bytes, with its length
    assert len(data) < 32_000  # so no record is split between two blocks
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7:end]), data[end:]
        if record.HasField("history"):
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
    return rows


def series(rows, name, axis="_step"):
    return [(row[axis], row[name]) for row in rows if name in row]


def test_wandb_keeps_the_rows_that_the_user_logs_at_their_own_steps(wandb, clock, monkeypatch):
    calls, logger = count_calls(monkeypatch, wandb.Run, "log"), WandbLogger(prefix="a")
    run = fit(lambda: Timed(clock, at_its_own_step), FastPath(backend="eager"), logger=logger)
    assert not run.warnings and calls["log"] == 8
    rows = history(logger)
    assert series(rows, "own") == [(step, step) for step in range(8)]
    assert series(rows, f"a-{TIME}") == [(step, pytest.approx(step)) for step in range(1, 8)]


def test_wandb_gets_means_in_lightnings_rows(wandb, clock, monkeypatch):
    calls, logger = count_calls(monkeypatch, wandb.Run, "log"), WandbLogger()
    train(clock, through_lightning, logger, log_every_n_steps=4)
    assert calls["log"] == 2 and "log_metrics" not in vars(logger) and "log" not in vars(logger.experiment)
    rows = history(logger)
    assert series(rows, "own", "trainer/global_step") == [(3, 3), (7, 7)]
    assert series(rows, TIME, "trainer/global_step") == [(3, pytest.approx(2.5)), (7, pytest.approx(6.5))]


def test_wandb_gets_the_mean_of_a_run_that_logs_past_the_logger(wandb, clock):
    logger = WandbLogger()
    train(clock, lambda module: wandb.log({"own": 1}, step=module.global_step), logger)
    wandb.log({"later": 1}, step=7)
    rows = history(logger)
    assert series(rows, "own") == [(step, 1) for step in range(8)] and series(rows, "later") == [(7, 1)]
    assert series(rows, TIME) == [(7, pytest.approx(4.5))]


@pytest.fixture
def mlflow_logger(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    return lambda: MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())


def stored(logger, name):
    return [(each.step, each.value) for each in logger.experiment.get_metric_history(logger.run_id, name)]


def test_mlflow_gets_means_and_no_more_calls_while_csv_keeps_every_step(mlflow_logger, clock, monkeypatch):
    from mlflow import MlflowClient

    calls = count_calls(monkeypatch, MlflowClient, "log_batch", "log_metric", "get_run")
    train(clock, through_lightning, mlflow_logger(), meter=False, log_every_n_steps=4)
    without = calls.copy()
    calls.clear()
    logger, table = mlflow_logger(), CSVLogger("logs")
    train(clock, through_lightning, [logger, table], log_every_n_steps=4)
    assert calls == without and calls["log_batch"] == 2
    assert stored(logger, "own") == [(3, 3), (7, 7)]
    assert stored(logger, TIME) == [(3, pytest.approx(2.5)), (7, pytest.approx(6.5))]
    assert stored(logger, "fastpath/samples_per_sec")[0] == (3, pytest.approx(16 / 0.010))
    rows = csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows if row[TIME]] == [*range(8)]


def test_validation_batches_carry_nothing_and_a_silent_run_gets_one_mean(mlflow_logger, clock, monkeypatch):
    monkeypatch.setattr(Timed, "val_dataloader", lambda self: batches([1]))
    train(clock, nothing, logger := mlflow_logger(), val_check_interval=4, log_every_n_steps=1)
    assert stored(logger, "val") == [(0, 1), (1, 1)]
    assert stored(logger, TIME) == [(7, pytest.approx(4.5))]


def test_a_logger_that_is_pickled_during_a_fit_holds_nothing_of_ours(mlflow_logger, clock):
    copies = []
    train(clock, lambda module: copies.append(pickle.dumps(module.logger)), mlflow_logger(), max_steps=1)
    assert b"lightning_fastpath" not in copies[0]
    pickle.loads(copies[0]).log_metrics({"own": 1.0}, step=0)
