"""A fault costs speed, never a step."""

import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from lightning_fastpath import FastPath
from lightning_fastpath.compile import builder, program
from lightning_fastpath.cudagraphs import capture, entry, graphs
from lightning_fastpath.errors import FallbackError
from tests.training import CPU, ROOT, ConvNet, Target, Task, compare, fit, prepare_target


def exact(graph, example_inputs):
    return graph.forward


def skewed(graph, example_inputs):
    return lambda *args: [out * 1.3 if index == 0 else out for index, out in enumerate(graph(*args))]


def broken(graph, example_inputs):
    raise RuntimeError("no can do")


def crashing(graph, example_inputs):
    return lambda *args: 1 / 0


BACKENDS = {
    "wrong forward": (aot_autograd(fw_compiler=skewed, bw_compiler=exact), "output 0 differs"),
    "wrong backward": (aot_autograd(fw_compiler=exact, bw_compiler=skewed), "the gradient of"),
    "forward does not compile": (broken, "no can do"),
    "backward does not compile": (aot_autograd(fw_compiler=exact, bw_compiler=broken), "no can do"),
    "backward crashes": (aot_autograd(fw_compiler=exact, bw_compiler=crashing), "ZeroDivisionError"),
}


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 2e-5), ("bf16-mixed", 2e-2)])
@pytest.mark.parametrize("kind", BACKENDS)
def test_a_faulty_backend_is_dropped_with_one_warning(device, kind, precision, tolerance):
    backend, cause = BACKENDS[kind]
    fast = compare(Task, Target(device), {"backend": backend}, tolerance, warns=1, precision=precision)
    assert "region net" in fast.warnings[0] and cause in fast.warnings[0]
    assert (fast.region()["status"], fast.region()["backend"]) == ("fallback", "eager")


@pytest.mark.parametrize("kind", ["wrong forward", "wrong backward"])
def test_dropout_neither_hides_a_wrong_backend_nor_condemns_a_right_one(target, kind):
    def make():
        return Task(torch.nn.Sequential(ConvNet(), torch.nn.Linear(2, 32), torch.nn.Dropout(), torch.nn.Linear(32, 2)))

    assert compare(make, target, {"backend": BACKENDS[kind][0]}, warns=1).region()["status"] == "fallback"
    compare(make, target, {"backend": aot_autograd(fw_compiler=exact)}).assert_fast(target)


def test_a_backend_that_draws_other_masks_is_dropped():
    def reseeding(graph, example_inputs):
        return lambda *args: (torch.rand(1), graph(*args))[1]

    fast = compare(
        lambda: Task(torch.nn.Sequential(ConvNet(), torch.nn.Dropout())), CPU, {"backend": reseeding}, warns=1
    )
    assert fast.region()["status"] == "fallback"


def test_a_graph_that_replays_wrongly_costs_only_the_graph(target, monkeypatch):
    monkeypatch.setattr(entry, "copy_in_order", lambda *args: program.copy_in_order(*args) * 1.3)
    fast = compare(Task, target, {"backend": "aot_eager"}, warns=int(target.graphs))
    fast.assert_fast(CPU)
    assert fast.region()["backend"] == "aot_eager"
    assert not target.graphs or "output 0 differs" in fast.warnings[0]


def test_a_region_that_no_config_gets_right_is_left_untouched(target, monkeypatch):
    build = builder.ProgramBuilder.build

    def sabotaged(self, spec, config):
        built = build(self, spec, config)
        built.program.before_call = lambda: 1 / 0
        return built

    monkeypatch.setattr(builder.ProgramBuilder, "build", sabotaged)
    fast = compare(Task, target, {"backend": "aot_eager"}, warns=1)
    assert "left untouched: ZeroDivisionError" in fast.warnings[0] and fast.region()["fast_calls"] == 0


def test_without_a_cxx_compiler_the_run_goes_on(tmp_path):
    script = (
        "from tests.training import *; fast = compare(Task, options={'backend': 'auto'}, warns=1); "
        "print(fast.region()['status'], fast.warnings[0])"
    )
    paths = os.pathsep.join([str(ROOT), *sys.path])
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | missing, capture_output=True, text=True)
    assert "fallback FastPath, region net: inductor is not used" in run.stdout, run.stderr
    assert "C++ compiler" in run.stdout.splitlines()[-1]


def test_strict_raises_instead():
    with pytest.raises(FallbackError, match=r"region net.*no can do"):
        fit(Task, FastPath(backend=broken, strict=True))


def test_without_verification_a_wrong_backend_goes_live_and_the_report_says_unverified():
    fast = fit(Task, FastPath(backend=BACKENDS["wrong backward"][0], verify=False))
    assert fast.region()["status"] == "active" and not fast.region()["verified"]


@pytest.mark.parametrize("direction", ["fw_compiler", "bw_compiler"])
def test_compiled_code_that_fails_later_costs_no_step(direction):
    calls = []

    def tiring(graph, example_inputs):
        return lambda *args: (calls.append(1), 1 / (len(calls) < 8), graph(*args))[2]

    backend = aot_autograd(**{"fw_compiler": exact, "bw_compiler": exact, direction: tiring})
    fast = compare(Task, options={"backend": backend}, warns=1)
    assert "ZeroDivisionError" in fast.region()["reason"]


def test_a_failed_capture_keeps_the_compiler(target, monkeypatch):
    def out_of_memory(device, pool):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(capture, "recording", out_of_memory)
    fast = compare(Task, target, {"backend": "aot_eager"}, warns=int(target.graphs))
    fast.assert_fast(CPU)
    assert not target.graphs or "out of memory" in fast.region()["reason"]


@pytest.mark.gpu
def test_a_capture_that_cuda_invalidates_leaves_the_device_usable():
    class Waiting(ConvNet):
        def forward(self, x):
            torch.cuda.synchronize()
            return torch.nn.functional.dropout(super().forward(x), 0.2)

    fast = compare(lambda: Task(Waiting()), Target("cuda"))
    fast.assert_fast(CPU)
    assert "waits for the device" in fast.skipped("cuda_graphs")
    compare(Task, Target("cuda")).assert_fast(Target("cuda", graphs=True))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_memory_that_really_runs_out_in_a_capture_costs_only_the_graph(direction):
    def greedy(graph, example_inputs):
        def run(*args):
            if torch._C._cuda_isCurrentStreamCapturing():
                torch.empty(1 << 42, device="cuda")
            return graph(*args)

        return run

    compilers = {"fw_compiler": exact, "bw_compiler": exact, f"{direction[0]}w_compiler": greedy}
    fast = compare(Task, Target("cuda"), {"backend": aot_autograd(**compilers)}, warns=1)
    fast.assert_fast(CPU)
    assert "OutOfMemoryError" in fast.warnings[0]


@pytest.mark.parametrize("at_step", [0, 1, 2, 5])
def test_the_users_own_exception_arrives_unchanged_and_the_model_is_left_plain(target, at_step):
    class Fussy(ConvNet):
        def forward(self, x):
            if self.fail:
                raise KeyError("mine")
            return super().forward(x)

    class Failing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.fail = batch_idx == at_step

    model = Failing(Fussy())
    classes = [type(module) for module in model.modules()]
    with pytest.raises(KeyError, match="mine"):
        fit(lambda: model, FastPath(backend="eager", channels_last=True), target)
    assert [type(module) for module in model.modules()] == classes
    assert not any("forward" in vars(module) for module in model.modules())
    assert "training_step" not in vars(model.trainer.strategy)


def test_a_later_capture_that_fails_gives_one_warning(monkeypatch):
    class Evicting(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5 and self.trainer.callbacks:  # not in the eager run
                monkeypatch.setattr(graphs.CUDAGraphs, "idle_entry", lambda self: None)
                monkeypatch.setattr(graphs.CUDAGraphs, "capture", lambda *_: 1 / 0)

    run = compare(Evicting, prepare_target("simulated", monkeypatch), warns=1)
    assert "a later capture failed (ZeroDivisionError" in run.warnings[0]
    assert run.region()["graph_replays"] == 3 and run.region()["fast_calls"] > 3 and not run.region()["cuda_graph"]
