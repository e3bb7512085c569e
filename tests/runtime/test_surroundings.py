"""Exceptions, wrappers, modes, threads, allocators and devices around a region."""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_fastpath import FastPath
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from tests.guards.test_state import scaled
from tests.training import ROOT, ConvNet, Target, Task, compare, fit

BAD_STEP = 5
CHECKS = {  # each raises for a negative number
    "assert": "assert level > 0, 'bad'",
    "distribution": "h = h + torch.distributions.Normal(h, level).mean",
    "cholesky": "h = h @ torch.linalg.cholesky(level * torch.eye(2, device=h.device))",
    "inverse": "h = h @ ((level + 1) * torch.eye(2, device=h.device)).inverse()",
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", CHECKS)
def test_an_exception_that_the_step_catches_is_raised(target, kind, backend, monkeypatch):
    if backend == "inductor" and target.accelerator == "cpu":
        pytest.skip("Inductor compiles too slowly on a CPU")
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    Path("checked.py").write_text(f"import torch\ndef check(h, level):\n    {CHECKS[kind]}\n    return h\n")
    spec = importlib.util.spec_from_file_location("checked", "checked.py")  # pytest rewrites the asserts of this file
    spec.loader.exec_module(checked := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "checked", checked)

    class Checked(ConvNet):
        def forward(self, x, level):
            return checked.check(super().forward(x), level)

    class Catching(Task):
        def training_step(self, batch, batch_idx):
            level = torch.tensor(-1.0 if batch_idx == BAD_STEP else 1.0, device=self.device)
            with contextlib.suppress(AssertionError, ValueError, torch.linalg.LinAlgError):
                self.losses.append((loss := self.net(batch[0], level).square().mean()).detach())
                return loss

    fast = compare(lambda: Catching(Checked()), target, {"backend": backend})
    assert len(fast.model.losses) == 7 and fast.region()["fast_calls"] == 5


@pytest.mark.parametrize("step", [0, 4])
def test_a_forward_that_is_wrapped_inside_a_step(target, step):
    class Wrapping(Task):
        def loss(self, x, y):
            if self.global_step == step:
                original = self.net.forward
                self.net.forward = lambda x: original(2 * x)
            return super().loss(x, y)

    compare(Wrapping, target).assert_fast(target)


def test_a_function_mode_sees_eagers_calls(target):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result / 2 if func is nn.functional.linear else result

    class Switching(Task):
        def loss(self, x, y):
            with Halving() if self.global_step > 4 else torch.device(self.device):
                return super().loss(x, y)

    fast = compare(Switching, target)
    fast.assert_fast(target)
    assert "torch function" in fast.skipped("some calls")


def test_a_call_from_another_thread_runs_in_eager(target):
    class Threaded(Task):
        def loss(self, x, y):
            thread = threading.Thread(target=lambda: self.losses.append(self.net(x).detach()))
            thread.start()
            thread.join()
            return super().loss(x, y)

    assert compare(Threaded, target).region()["fast_calls"] == 6


def test_work_on_another_device_is_declined(target):
    fast = compare(lambda: Task(scaled(lambda net: len(torch.ones(1, device="meta") + 1))), target, warns=1)
    assert "it computes on meta" in fast.region()["reason"]
    fast.assert_fast(target, "net.head")


def test_only_the_models_code_is_told_of_a_capture_that_has_not_begun():
    ask, answers = "torch.cuda.is_current_stream_capturing()", []
    with CaptureConstants(is_capturing=True).on_capturing():
        answers += [eval(ask, {"torch": torch, "__name__": name}) for name in ("model", "torch._dynamo.convert_frame")]
        thread = threading.Thread(target=lambda: answers.append(eval(ask)))
        thread.start()
        thread.join()
        traced = torch.compile(lambda x: x + torch.cuda.is_current_stream_capturing(), backend="eager", fullgraph=True)
        assert traced(torch.zeros(())) == 1
    assert answers == [True, False, False]


def asking_for_a_break(graph, example_inputs):
    raise torch._subclasses.fake_tensor.DataDependentOutputException(torch.ops.aten.item.default)


@pytest.mark.parametrize("backend", ["aot_eager", asking_for_a_break])
def test_a_compile_logs_no_traceback(caplog, backend):
    import transformers.utils.logging  # noqa: F401 (it adds `warning_once` to all loggers)

    torch.compiler.reset()
    logging.getLogger("torch._dynamo").addHandler(caplog.handler)
    try:
        assert fit(Task, FastPath(backend=backend)).region()["fast_calls"]
    finally:
        logging.getLogger("torch._dynamo").removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.exc_info or "Traceback" in record.getMessage()]


def test_a_call_that_has_waited_for_one_capture_ends_before_the_next_begins(monkeypatch):
    events, has_begun = [], threading.Event()

    def synchronize():
        has_begun.set()
        time.sleep(0.05)
        events.append("synchronized")

    calls = {"synchronize": synchronize}
    monkeypatch.setattr(capture, "device_wide_calls", lambda: [(calls, "synchronize")])
    with capture._others_wait():
        (thread := threading.Thread(target=calls["synchronize"])).start()
        assert not has_begun.wait(0.05)
    has_begun.wait()
    with capture._others_wait():
        events.append("next capture")
    thread.join()
    assert events == ["synchronized", "next capture"]


@pytest.mark.gpu
def test_another_thread_uses_the_device_during_captures():
    class Busy(Task):
        def on_train_start(self):
            self.done, self.errors, self.rounds = threading.Event(), [], 0
            self.thread = threading.Thread(target=self.work)
            self.thread.start()

        def work(self):
            generator = torch.Generator("cuda")
            while not self.done.wait(0.0005):
                try:
                    x = torch.ones(4096).pin_memory().to("cuda", non_blocking=True)
                    (x * torch.rand(4096, device="cuda", generator=generator)).sum().item()
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
                    self.rounds += 1
                except Exception as error:
                    self.errors.append(error)

        def on_train_end(self):
            self.done.set()
            self.thread.join()

    fast = compare(Busy, Target("cuda", graphs=True))
    fast.assert_fast(Target("cuda", graphs=True))
    assert fast.model.rounds and not fast.model.errors


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "value", "graphs"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", False),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", False),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True),
    ],
)
def test_other_allocators(name, value, graphs):
    code = f"""
from tests.training import *
torch.backends.cudnn.allow_tf32 = False
fast = compare(Task, Target("cuda"), dict(backend="aot_eager"))
fast.assert_fast(Target("cuda", {graphs}))
assert ("caching allocator" in fast.skipped("cuda_graphs")) != {graphs}
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env={**os.environ, name: value}, check=True)
