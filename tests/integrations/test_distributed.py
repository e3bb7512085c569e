import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from lightning_fastpath import FastPath
from lightning_fastpath.errors import FallbackError
from tests.training import ROOT, Scalars, Target, Task, assert_same_weights, batches, fit


class Reporting(Task):
    def setup(self, stage):
        torch.backends.cudnn.allow_tf32 = False  # in the children too

    def on_train_end(self):
        for callback in self.trainer.callbacks:
            if isinstance(callback, FastPath):
                Path(f"rank{self.global_rank}.json").write_text(json.dumps(callback.report().to_dict()))


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_ddp_spawn_trains_to_the_baselines_weights(device, ranks, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    arguments = {"use_distributed_sampler": False, "accumulate_grad_batches": 2, "data": batches([4] * 8)}
    plain = fit(Reporting, None, Target(device), **arguments)  # each rank sees these batches, so one process will do
    arguments |= {"strategy": "ddp_spawn", "devices": ranks}
    fast = fit(Reporting, FastPath(backend="aot_eager", channels_last=True), Target(device), **arguments)
    assert_same_weights(fast.model, plain.model, 2e-5 if device == "cpu" else 2e-4)
    for rank in range(ranks):
        (region,) = json.loads(Path(f"rank{rank}.json").read_text())["regions"]
        assert (region["status"], region["cuda_graph"]) == ("active", device == "cuda")


@pytest.mark.parametrize(
    "how", ["gloo", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("nccl", "gloo-on-one-gpu"))]
)
def test_every_rank_trains_to_the_baselines_weights_whatever_it_decides(how):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "tests.integrations.ranks", how]
    run = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True, timeout=900)
    assert len(list(Path().glob("passed*"))) == (1 if how == "nccl" else 2), run.stderr[-6000:]


class OwnEngine(Strategy):
    root_device, is_global_zero = SingleDeviceStrategy().root_device, True
    global_rank = local_rank = 0
    world_size = 1
    reduce = all_gather = broadcast = staticmethod(lambda value, *args, **kwargs: value)
    barrier = model_to_device = lambda *args, **kwargs: None


def test_an_unknown_engine_gets_a_warning_an_untouched_run_and_its_throughput():
    logger = Scalars()
    fast = fit(Task, FastPath(), strategy=OwnEngine(), logger=logger)
    assert_same_weights(fast.model, fit(Task).model, 0)
    assert len(fast.warnings) == 1 and "OwnEngine" in fast.warnings[0] and "OwnEngine" in fast.skipped("everything")
    assert not fast.report["regions"] and len(logger.series("fastpath/step_time_ms")) == 8
    with pytest.raises(FallbackError, match="OwnEngine"):
        fit(Task, FastPath(strict=True), strategy=OwnEngine())
