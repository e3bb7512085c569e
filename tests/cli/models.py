"""Functions for `fastpath bench`, whose steps take a known time."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

FORWARD_MS, BACKWARD_MS, OPTIMIZER_MS, LOADER_MS = 20, 40, 10, 5
SLOW_LOADER_MS = 80


def sleep(ms):
    time.sleep(ms / 1e3)


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        sleep(OPTIMIZER_MS)
        return loss


class Sleeper(L.LightningModule):
    def __init__(self, diary=None):
        super().__init__()
        self.net, self.diary = nn.Linear(3, 2), diary

    def training_step(self, batch, batch_idx):
        print("what a module prints is no answer")
        if self.diary:
            with open(self.diary, "a") as file:
                print(os.getpid(), file=file)
        sleep(FORWARD_MS)
        loss = self.net(batch["x"]).square().mean()
        loss.register_hook(lambda _: sleep(BACKWARD_MS))
        return loss

    def configure_optimizers(self):
        return SlowSGD(self.parameters(), lr=0.01)


class TwoUpdates(Sleeper):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()


def collate(rows):
    sleep(LOADER_MS)
    return {"x": torch.stack(rows)}


def sleeper(batch_size=4, diary=None):
    return Sleeper(diary), DataLoader(torch.randn(5 * batch_size, 3), batch_size, collate_fn=collate)


def collate_slowly(rows):
    sleep(SLOW_LOADER_MS)
    return {"x": torch.stack(rows)}


def slow_loader():
    module = Sleeper()
    module.training_step = lambda batch, batch_idx: module.net(batch["x"]).sum()
    return module, DataLoader(torch.randn(400, 3), 4, num_workers=1, collate_fn=collate_slowly)


def manual():
    return TwoUpdates(), sleeper()[1]


def other_namespace():
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 2)

        def training_step(self, batch, batch_idx):
            return self.net(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Module(), sleeper()[1]


class OtherRelease(L.Callback):
    """It is no FastPath, but answers as one does."""

    def __init__(self, diary):
        self.diary, self.steps = diary, 0

    @property
    def warmed_up(self):
        return self.steps >= 9

    def report(self):
        return SimpleNamespace(to_dict=lambda: {"steps": self.steps})

    def on_train_batch_start(self, *_):
        self.steps += 1
        with open(self.diary, "a") as file:
            print(os.getpid(), os.environ["TRITON_CACHE_DIR"], file=file)


def own_trainer(stopwatch, folder, diary):
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=-1, default_root_dir=folder, callbacks=[stopwatch, OtherRelease(diary)]
    )
    trainer.fit(*sleeper())


COMPILING = "compiling"
COMPILER = f"""
import os, sys, time
while not os.path.exists(sys.argv[1] + ".done"):
    with open(sys.argv[1], "a") as file:
        file.write("{COMPILING}\\n")
    time.sleep(0.005)
"""


def with_a_compiler(stopwatch, folder, diary):
    subprocess.run([sys.executable, "-c", COMPILER, diary], check=True, timeout=300)
    beside_a_compiler(stopwatch, folder, diary)


def beside_a_compiler(stopwatch, folder, diary):
    while not os.path.exists(diary):
        sleep(10)
    own_trainer(stopwatch, folder, diary)


def crashes_when_large(batch_size):
    module, loader = sleeper(batch_size)
    if batch_size > 4:
        module.on_train_start = lambda: os._exit(7)
    return module, loader


def only_a_module():
    return Sleeper()


def raises():
    raise KeyError("weights")


def spent_loader():
    return Sleeper(), iter([{"x": torch.randn(4, 3)}] * 2)
