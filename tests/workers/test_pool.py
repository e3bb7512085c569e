"""Workers take only the room that there is, share their work, and end with the run."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import wait

import pytest
import torch

from lightning_fastpath import FastPath
from lightning_fastpath.workers import cache, jobs, pool
from tests.cudagraphs.test_breaks import rows
from tests.runtime.test_background import INDUCTOR, cold, one_layer, target
from tests.training import ROOT, fit

__all__ = ["cold", "target"]
pytestmark = pytest.mark.workers
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("cores", "free_gib", "local_ranks", "workers"),
    [(64, 500, 1, 8), (4, 500, 1, 3), (64, 9, 1, 2), (32, 500, 8, 3), (64, 70, 8, 2), (8, 500, 8, 0)],
)
def test_the_ranks_of_a_node_divide_its_cores_and_memory(monkeypatch, cores, free_gib, local_ranks, workers):
    monkeypatch.setattr(pool, "usable_cores", lambda: cores)
    monkeypatch.setattr(pool, "free_host_bytes", lambda: free_gib << 30)
    assert pool.capacity(CPU, local_ranks) == workers


def test_no_worker_starts_once_the_room_is_gone(monkeypatch):
    monkeypatch.setattr(pool, "free_host_bytes", lambda: 0)
    workers = pool.Workers(1)
    assert workers.submit(jobs.Job("", "", CPU, b"")).result(0) is pool.Outcome.REFUSED and not workers._processes


def test_a_graph_that_another_rank_compiles_waits_while_the_others_go_first(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "capacity", lambda *_: 1)
    monkeypatch.setattr(pool, "_ask", lambda process, job: asked.append(job.name) or pool.Outcome.CACHED)
    workers = pool.Workers(local_ranks=2)
    with cache.lock_for("first"):
        first, second = (workers.submit(jobs.Job(name, name, CPU, b"")) for name in ("first", "second"))
        assert second.result(timeout=30) is pool.Outcome.CACHED and not wait([first], timeout=0.3).done
    assert first.result(timeout=30) is pool.Outcome.CACHED and asked == ["second", "first"]
    workers.close()


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ZeroDivisionError])
def test_workers_end_with_the_fit(target, cold, monkeypatch, ending):
    def make():
        def end(*_):
            if started and ending:
                raise ending

        task = one_layer()
        task.on_train_batch_end = end
        return task

    started, start = [], pool.Workers._start
    monkeypatch.setattr(pool.Workers, "_start", lambda workers: start(workers) or started.extend(workers._processes))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # after Ctrl-C, Lightning would ignore any further one
    plugin = FastPath(**INDUCTOR)
    try:
        fit(make, plugin, target, rows(6))
    except (SystemExit, ZeroDivisionError):
        assert ending
    assert len(started) == 1 and not is_running(started[0].pid) and "still being" in str(plugin.report())


KILLED = """
import time, torch
from lightning_fastpath.workers import jobs, pool

workers, pool.capacity = pool.Workers(1), lambda *_: 1
workers.submit(jobs.Job("key", "name", torch.device("cpu"), b""))
print(next(iter(workers._processes)).pid, flush=True)
time.sleep(60)
"""


def test_a_worker_ends_when_its_trainer_is_killed():
    with subprocess.Popen([sys.executable, "-c", KILLED], stdout=subprocess.PIPE, cwd=ROOT) as trainer:
        worker = int(trainer.stdout.readline())
        assert is_running(worker)
        trainer.send_signal(signal.SIGKILL)
    assert any(time.sleep(0.1) or not is_running(worker) for _ in range(300))


UNGUARDED = """
import os, sys, time
from concurrent.futures import wait
import lightning as L, pytest, torch
from lightning_fastpath import FastPath
from lightning_fastpath.workers import pool
from tests import simulated_graphs

print("the script runs")
simulated_graphs.install(pytest.MonkeyPatch())
pool.capacity, futures, submit = lambda *_: 1, [], pool.Workers.submit
pool.Workers.submit = lambda *args: futures.append(submit(*args)) or futures[-1]
torch.compiler.config.cache_key_tag = str(time.time())
os.makedirs("outputs"), os.chdir("outputs")
open("random.py", "w").write("raise ImportError")


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(8, 8)

    def training_step(self, batch, batch_idx):
        wait(futures)
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


plugin = FastPath(backend="inductor")
L.Trainer(accelerator="cpu", max_epochs=1, plugins=[plugin]).fit(Model(), iter(torch.rand(9, 4, 8)))
print([each.result().name for each in futures], plugin.report().regions[0].compiled_blocks)
"""


def test_workers_need_no_main_module_and_no_fixed_working_folder():
    """A notebook's classes are in no file, and Hydra changes the folder."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    script = f"import sys; sys.path.remove(''){UNGUARDED}"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.count("the script runs") == 1 and "['CACHED'] 1" in done.stdout, done.stdout + done.stderr


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False
