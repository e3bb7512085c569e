"""The real Thunder. Most tests leave out its fusion executor, which would spend their time in a C++ compiler."""

import importlib.util
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath
from lightning_fastpath.backends import create_compiler
from lightning_fastpath.backends.thunder import importing
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.nn import GroupNorm
from tests.training import Block, ConvNet, Target, Task, batches, compare, fit

UNFUSED = {"backend": "thunder", "backend_options": {"executors": []}}


@pytest.fixture
def traces(monkeypatch):
    """Gives the symbols of every trace that has run, forward and backward, with those inside fusions."""
    importing.import_thunder()
    import thunder

    jitted, jit = [], thunder.jit
    monkeypatch.setattr(thunder, "jit", lambda *args, **kwargs: jitted.append(jit(*args, **kwargs)) or jitted[-1])

    def symbols():
        found = [(thunder.last_traces(each), thunder.last_backward_traces(each)) for each in jitted]
        outer = [symbol for pair in found for each in pair if each for symbol in each[-1].bound_symbols]
        return [inner for symbol in outer for inner in (symbol.subsymbols if symbol.sym.is_fusion else [symbol])]

    return symbols


def dtypes_of(symbols, word):
    """Of the first operand, for each symbol with that word in its name."""
    return {str(each.flat_proxy_args[0].dtype).split(".")[-1] for each in symbols if word in each.sym.name}


def names(symbols):
    return {each.sym.name for each in symbols}


class Frozen(Task):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))
        self.encoder = ConvNet().requires_grad_(False)

    def loss(self, x, y):
        with torch.no_grad():
            features = self.encoder(x)
        return F.mse_loss(self.net(features).float(), y)


def test_a_trained_region_gets_graphs_verification_and_a_report(target, traces):
    run = compare(Task, target, UNFUSED)
    run.assert_fast(target)
    region = run.region()
    assert (region["backend"], region["compiled_blocks"], region["verified"]) == ("thunder", 2, True)
    assert "fastpath_convolution_backward" in names(traces())


def test_the_default_executors_fuse_a_frozen_and_a_trained_region(device, traces):
    target = Target(device, graphs=device == "cuda")
    run = compare(Frozen, target, {"backend": "thunder"}, tolerance=2e-2, precision="bf16-mixed")
    for path in ("encoder", "net"):
        run.assert_fast(target, path)
        assert (run.region(path)["backend"], run.region(path)["dtype"]) == ("thunder", "bfloat16")
    assert dtypes_of(traces(), "conv2d") | dtypes_of(traces(), "convolution") == {"bfloat16"}


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", "bfloat16"), ("32-true", "float32")])
def test_convolutions_run_in_the_trainers_precision(device, traces, precision, dtype):
    target = Target(device, graphs=device == "cuda")
    compare(Task, target, UNFUSED, tolerance=2e-2, precision=precision).assert_fast(target)
    assert dtypes_of(traces(), "convolution_forward") == dtypes_of(traces(), "convolution_backward") == {dtype}


def _kept_in_fp32(x, w):
    with torch.autocast(x.device.type, enabled=False):
        return x @ w


CALLS = {
    "mm": lambda x, w: torch.mm(x, w),
    "bmm": lambda x, w: torch.bmm(x[None], w[None]),
    "baddbmm": lambda x, w: torch.baddbmm(x[None], x[None], w[None]),
    "addmm": lambda x, w: torch.addmm(w[0], x, w),
    "einsum": lambda x, w: torch.einsum("ab,bc->ac", x, w),
    "transposed convolution": lambda x, w: F.conv_transpose2d(x.view(1, 8, 2, 4), w.view(8, 2, 2, 2)),
    "masked attention": lambda x, w: F.scaled_dot_product_attention(*[(x @ w)[None, None]] * 3, attn_mask=w),
    "softmax": lambda x, w: (x @ w).softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x @ w, (8,), w[0], w[1]),
    "sum and power": lambda x, w: (x @ w).pow(2).sum(0),
    "squared error": lambda x, w: F.mse_loss(x @ w, x),
    "cross entropy": lambda x, w: F.cross_entropy(x @ w, x.argmax(-1)),
    "concatenation": lambda x, w: torch.cat([x @ w, x]),
    "autocast switched off": _kept_in_fp32,
    "dropout": lambda x, w: F.dropout((x @ w).t() + 1) + F.dropout(x),
    "write through a view": lambda x, w: (y := x @ w, y[0].mul_(3), y + 1)[2],
    "dropout in a checkpoint": lambda x, w: torch.utils.checkpoint.checkpoint(
        lambda y: F.dropout(y @ w) @ w, x + 1, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_has_eagers_dtype_values_and_gradients_under_autocast(device, name):
    def call(x, w):
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            return CALLS[name](x, w)

    def results(function):
        torch.manual_seed(0)
        leaves = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
        result = function(*leaves)
        return result, torch.autograd.grad(result, leaves, torch.randn(result.shape).to(result))

    torch._dynamo.reset()
    compiled = torch.compile(call, backend=create_compiler("thunder", {"executors": []}), fullgraph=True, dynamic=False)
    (actual, gradients), (expected, wanted) = results(compiled), results(call)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients, wanted, rtol=3e-2, atol=0.1)


def test_precision_holds_after_a_graph_break(device, traces):
    class Broken(Block):
        def forward(self, x):
            x = x.float().sin()
            torch._dynamo.graph_break()
            return self.conv(x) + torch.bmm(x.flatten(0, 1), x.flatten(0, 1)).view_as(x)

    target = Target(device, graphs=device == "cuda")
    compare(lambda: Task(ConvNet(Broken)), target, UNFUSED, tolerance=2e-2, precision="bf16-mixed").assert_fast(target)
    assert (
        dtypes_of(traces(), "convolution") == dtypes_of(traces(), "matmul") | dtypes_of(traces(), "bmm") == {"bfloat16"}
    )


class OwnActivation(Block):
    def __init__(self, norm=GroupNorm, channels=8, groups=2):
        super().__init__(channels)
        self.norm = norm(groups, channels, act="silu")

    def forward(self, x):
        return x + self.conv(self.norm(x))


@pytest.mark.parametrize("block", [Block, OwnActivation])
def test_the_executor_runs_our_group_norm_both_ways(kernel_device, traces, block):
    target = Target(kernel_device, graphs=kernel_device == "cuda")
    options = {**UNFUSED, "group_norm": "triton", "channels_last": True}
    run = compare(lambda: Task(ConvNet(block)), target, options, data=batches((2,) * 4))
    run.assert_fast(target)
    assert run.rewrites["group_norm_silu"] == 2
    assert {"fastpath_group_norm_forward", "fastpath_group_norm_backward"} <= names(traces())
    assert not any("silu" in name or "sigmoid" in name for name in names(traces()))


class Wide(ConvNet):
    def __init__(self, block):
        super().__init__(block)
        self.stem, self.head = nn.Conv2d(3, 128, 3, padding=1), nn.Linear(128, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("choice", "kernel"), [("apex", "apex_group_norm"), ("auto", "group_norm")])
def test_the_executor_runs_apex_and_traces_a_models_own_apex_norm(traces, own, choice, kernel):
    apex = pytest.importorskip("apex.contrib.group_norm")

    def block():
        made = OwnActivation(apex.GroupNorm, 128, 32) if own else Block(128)
        made.norm = made.norm if own else nn.GroupNorm(32, 128)
        return made

    target, options = Target("cuda", graphs=True), {"backend": "thunder", "group_norm": choice}
    compare(lambda: Task(Wide(block)), target, options, tolerance=2e-2, precision="bf16-mixed").assert_fast(target)
    assert {f"fastpath_{kernel}_forward", f"fastpath_{kernel}_backward"} <= names(traces())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(0.3)

    def forward(self, x):
        y = self.norm(self.conv(x.sin()))
        y += x
        return self.drop(F.relu(y, inplace=True)).tanh()


def test_dropout_statistics_and_writes_are_left_to_torch_and_reported(target):
    run = compare(lambda: Task(ConvNet(Stateful)), target, UNFUSED, tolerance=1e-4)
    run.assert_fast(target)
    assert run.cause("left to eager") == "the backend does not compile add_, batch_norm, dropout, iadd, relu"


def test_a_wrong_trace_is_caught_and_the_region_falls_back():
    importing.import_thunder()
    import thunder

    wrong = thunder.extend.OperatorExecutor("wrong")
    identity = wrong.register_operator("identity", like=thunder.torch.silu, fn=lambda x, inplace=False: x + 0)
    wrong.register_implementation(thunder.torch.silu, identity)
    run = compare(Frozen, options={"backend": "thunder", "backend_options": {"executors": [wrong]}}, warns=1)
    assert run.region("encoder")["status"] == "fallback"
    assert "differs from eager's" in run.region("encoder")["reason"]


def test_sizes_that_keep_changing_run_without_thunder():
    run = fit(Task, FastPath(**UNFUSED), data=batches(range(2, 12)))
    assert "compile again for each size" in run.region()["reason"]


def test_nvfuser_is_preferred_where_thunder_has_it(monkeypatch):
    importing.import_thunder()
    import thunder

    def executors():
        return [each.name for each in create_compiler("thunder", {}).args[0]["executors"]]

    monkeypatch.setattr(thunder, "get_all_executors", tuple)
    assert executors() == ["fastpath", "torchcompile"]
    monkeypatch.setattr(thunder, "get_all_executors", lambda: [thunder.extend.FusionExecutor("nvfuser")])
    assert executors() == ["fastpath", "nvfuser"]


def test_importing_it_leaves_torch_as_it_was():
    importing.import_thunder()
    owners = [getattr(each, "__module__", "") for each in (*vars(torch.Tensor).values(), torch.autograd.Function.apply)]
    assert importing.__name__ not in owners


def test_mistakes_are_named_before_training(monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'torchcompile'"):
        FastPath(backend="thunder", backend_options={"executors": "torch_compile"})
    monkeypatch.setitem(sys.modules, "thunder.dynamo.utils", None)
    with pytest.raises(ConfigError, match=r"works with lightning-thunder 0\.2\.6 on torch 2\.11 to 2\.16"):
        importing.import_thunder.__wrapped__()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install lightning-thunder"):
        importing.import_thunder.__wrapped__()
