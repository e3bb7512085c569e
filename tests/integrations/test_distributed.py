import json
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_fastpath import FastPath
from lightning_fastpath.integrations import internals
from tests.training import QUIET, Target, Task, assert_same_weights, batches, fit


class Reporting(Task):
    def on_train_end(self):
        for callback in self.trainer.callbacks:
            if isinstance(callback, FastPath):
                Path(f"rank{self.global_rank}.json").write_text(json.dumps(callback.report().to_dict()))


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_ddp_trains_to_the_baselines_weights(device, ranks):
    arguments = {"strategy": "ddp_spawn", "devices": ranks, "accumulate_grad_batches": 2, "data": batches([4] * 16)}
    plain = fit(Reporting, None, Target(device), **arguments)
    fast = fit(Reporting, FastPath(backend="aot_eager", channels_last=True), Target(device), **arguments)
    assert_same_weights(fast.model, plain.model, 2e-5 if device == "cpu" else 2e-3)  # the children use TF32
    for rank in range(ranks):
        (region,) = json.loads(Path(f"rank{rank}.json").read_text())["regions"]
        assert (region["status"], region["cuda_graph"]) == ("active", device == "cuda")


def test_a_sharding_strategy_is_recognised():
    trainer = L.Trainer(**QUIET, accelerator="cpu", strategy=ModelParallelStrategy(), plugins=[FastPath()])
    assert "ModelParallelStrategy" in internals.unsupported_engine(trainer)


def test_an_unsupported_engine_gets_a_warning_and_an_untouched_run(monkeypatch):
    monkeypatch.setattr(internals, "unsupported_engine", lambda trainer: "it shards")
    fast = fit(Task, FastPath())
    assert fast.warnings == ["FastPath leaves the model and optimizer untouched: it shards"]
    assert fast.skipped("everything") == "it shards" and len(fast.model.losses) == 8
