"""The public GroupNorm."""

import inspect

import pytest
import torch
from torch.nn import functional as F

import lightning_fastpath
from lightning_fastpath.kernels.group_norm.reference import group_norm_reference
from lightning_fastpath.nn import GroupNorm
from tests.kernels.test_group_norm import error, sample
from tests.training import Block, ConvNet, Target, Task, batches, compare


def randomized(norm):
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    return norm


def reference(norm, x):
    return group_norm_reference(x, norm.num_groups, norm.weight, norm.bias, norm.eps, bool(norm.act))


def test_it_takes_apexs_arguments_and_torchs_state():
    names = list(inspect.signature(lightning_fastpath.nn.GroupNorm).parameters)
    assert names == ["num_groups", "num_channels", "eps", "affine", "device", "dtype", "act"]
    GroupNorm(2, 8, act="Swish").load_state_dict(torch.nn.GroupNorm(2, 8).state_dict(), strict=True)
    with pytest.raises(ValueError, match="'relu'"):
        GroupNorm(2, 8, act="relu")
    with pytest.raises(ValueError, match=r"\[batch, 8, ...\], not \[2, 6, 3\]"):
        GroupNorm(2, 8, affine=False)(torch.ones(2, 6, 3))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("act", [None, "", "silu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_result_has_the_inputs_dtype_and_layout_with_or_without_the_kernel(kernel_device, dtype, act, affine):
    x, _, _ = sample((2, 8, 5, 3), kernel_device, dtype)
    norm = randomized(GroupNorm(2, 8, affine=affine, device=kernel_device, act=act))
    y = norm(x)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    assert error(y, reference(norm, x)) < (1e-2 if dtype == torch.bfloat16 else 1e-6)


def test_a_gradient_penalty_differentiates_it_twice(kernel_device):
    x, _, _ = sample((2, 8, 5, 3), kernel_device)
    norm = randomized(GroupNorm(2, 8, device=kernel_device, act="silu"))

    def penalty_gradient(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), norm.weight)[0]

    assert error(penalty_gradient(norm(x)), penalty_gradient(reference(norm, x))) < 1e-5


def test_one_inductor_graph_serves_every_size(kernel_device):
    norm = randomized(GroupNorm(2, 8, device=kernel_device, act="silu"))
    compiled = torch.compile(lambda x: norm(x), fullgraph=True, dynamic=True)
    for index, shape in enumerate([(3, 8, 5, 7), (4, 8, 9, 2), (2, 8, 11, 13)]):
        x, _, _ = sample(shape, kernel_device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = [(y, *torch.autograd.grad(y.square().sum(), (x, norm.weight))) for y in (compiled(x), norm(x))]
        torch.testing.assert_close(*results, check_stride=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_under_the_plugin_it_is_counted(kernel_device, backend):
    class Own(Block):
        def __init__(self):
            super().__init__()
            self.norm = GroupNorm(2, 8, act="silu")

        def forward(self, x):
            return x + self.conv(self.norm(x))

    target, options = Target(kernel_device, kernel_device == "cuda"), {"backend": backend, "group_norm": "triton"}
    fast = compare(lambda: Task(ConvNet(Own)), target, options, data=batches([2] * 4))
    fast.assert_fast(target)
    assert fast.rewrites["group_norm_silu"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("side", [8, 128])
def test_reshapes_and_permutes_around_it_launch_no_copy(compiled, side):
    norm = GroupNorm(32, 320, device="cuda", act="silu")

    def on_tokens(tokens):
        image = tokens.view(2, side, side, 320).permute(0, 3, 1, 2)
        return norm(norm(image).flatten(2)).transpose(1, 2)

    function = torch.compile(on_tokens, fullgraph=True, dynamic=False) if compiled else on_tokens
    tokens = torch.randn(2, side * side, 320, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    direction = torch.randn_like(tokens)
    norm.requires_grad_(False)
    torch.autograd.grad(function(tokens), tokens, direction)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(function(tokens), tokens, direction)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    launched = [name for name in launched if not name.startswith("##")]  # Inductor's annotations
    assert len(launched) >= 4 and all(name.startswith("group_norm") for name in launched), launched


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_on_new_values():
    norm = randomized(GroupNorm(32, 128, device="cuda", act="silu"))
    x, _, _ = sample((1, 128, 96, 96), "cuda")
    graphed = torch.cuda.make_graphed_callables(lambda x: F.tanh(norm.requires_grad_(False)(x)), (x,))
    x = (x.detach() * 3).requires_grad_()
    results = [(y.clone(), torch.autograd.grad(y.sum(), x)[0].clone()) for y in (graphed(x), norm(x).tanh())]
    torch.testing.assert_close(*results)
