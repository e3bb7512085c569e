import warnings

import pytest
import torch
from torch import nn

from lightning_fastpath import accelerate
from lightning_fastpath.api import report
from tests.training import Block, ConvNet, Target, Task, compare

COMPILED = {"backend": "aot_eager"}


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        (32, "float32", 2e-5),
        ("32-true", "float32", 2e-5),
        (64, "float64", 1e-10),
        ("64-true", "float64", 1e-10),
        ("bf16", "bfloat16", 2e-2),
        ("bf16-mixed", "bfloat16", 2e-2),
        ("bf16-true", "bfloat16", 6e-2),
        (16, "float16", 2e-2),
        ("16-mixed", "float16", 2e-2),
        ("16-true", "float16", 2e-2),
    ],
)
def test_a_region_runs_in_the_trainers_precision(device, precision, dtype, tolerance):
    target = Target(device, graphs=device == "cuda")
    fast = compare(Task, target, COMPILED, tolerance, precision=precision)
    fast.assert_fast(target)
    on_cpu_as_bf16 = device == "cpu" and precision in (16, "16-mixed")  # Lightning's own choice
    assert fast.region()["dtype"] == ("bfloat16" if on_cpu_as_bf16 else dtype)
    assert fast.region()["compiled_blocks"] == 2


class KeptInFp32(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def test_a_block_kept_in_fp32_stays_so(target):
    fast = compare(lambda: Task(ConvNet(KeptInFp32)), target, COMPILED, 2e-2, precision="bf16-mixed")
    fast.assert_fast(target)
    assert fast.region()["dtype"] == "bfloat16+float32"


def test_a_region_kept_in_fp32_has_fp32_gradients_too(target):
    class Exact(Task):
        def loss(self, x, y):
            with torch.autocast(x.device.type, enabled=False):
                return super().loss(x, y)

    fast = compare(Exact, target, COMPILED, precision="bf16-mixed")
    fast.assert_fast(target)
    assert fast.region()["dtype"] == "float32"


def test_the_backend_finds_autocast_inside_the_graph_and_off_around_it():
    seen = []

    def backend(graph, example_inputs):
        seen.append(("_enter_autocast" in graph.code, torch.is_autocast_enabled("cpu")))
        return graph.forward

    compare(Task, options={"backend": backend}, tolerance=2e-2, precision="bf16-mixed").assert_fast()
    assert seen == [(True, False)]  # and both blocks share it


def test_inductor_is_the_default(device):
    target = Target(device, graphs=device == "cuda")
    fast = compare(Task, target, {"backend": "auto"}, 2e-2, precision="bf16-mixed")
    fast.assert_fast(target)
    assert (fast.region()["backend"], fast.region()["dtype"]) == ("inductor", "bfloat16")


@pytest.mark.parametrize(("error", "passes"), [(2e-8, True), (1e-4, False)])
def test_a_gradient_that_underflows_in_eagers_fp16_may_be_tiny_but_not_wrong(error, passes):
    def off_by_a_little(graph, inputs):
        def run(*args):
            for weight in (each for each in args if isinstance(each, nn.Parameter)):
                weight.register_hook(lambda gradient: gradient + error)
            return graph(*args)

        return run

    class Faint(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) * 1e-4 * 1e-4

    net = accelerate(Faint(12, 2), precision="16-mixed", backend=off_by_a_little)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(3):
            net(torch.ones(2, 3, 4)).sum().backward()
    assert (report(net).regions[0].status == "active") == passes


@pytest.mark.parametrize("is_tracked", [True, False])
def test_an_autocast_decorator_inside_a_region_keeps_its_graph_and_its_casts(target, is_tracked):
    class Decorated(nn.Linear):
        @torch.autocast(target.accelerator, torch.bfloat16)
        def forward(self, x):
            return super().forward(x.flatten(1))

    class Shifting(Task):
        def loss(self, x, y):
            with torch.set_grad_enabled(is_tracked):
                output = self.net(x)
            return (output - y).square().mean() + (self.net.weight - 1).square().mean() * 20

    compare(lambda: Shifting(Decorated(108, 2)), target, tolerance=1e-2, precision="bf16-mixed").assert_fast(target)
