"""With NVIDIA's APEX, built from its source; and without it."""

import importlib.util
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath
from lightning_fastpath.errors import ConfigError
from tests.optim.test_fused import Scheduled
from tests.training import ConvNet, Target, Task, assert_same_weights, compare, fit

GPU = Target("cuda", graphs=True)
HAS_APEX = all(map(importlib.util.find_spec, ("group_norm_cuda", "amp_C")))


def needs_apex(test):
    return pytest.mark.gpu(pytest.mark.skipif(not HAS_APEX, reason="needs APEX")(test))


@pytest.mark.parametrize("option", ["group_norm", "optimizer"])
def test_without_apex_the_error_says_how_to_get_it_and_how_not(option, monkeypatch):
    for name in ("group_norm_cuda", "amp_C"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigError, match=r"github.com/NVIDIA/apex#installation.*PyPI is something else"):
        FastPath(**{option: "apex"})


class Wide(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.conv = norm, nn.Conv2d(128, 128, 1)

    def forward(self, x):
        h = self.norm(x)
        return x + self.conv(h if hasattr(self.norm, "act") else F.silu(h))


def wide_task(*norms):
    net = ConvNet()
    net.stem, net.head, net.blocks = nn.Conv2d(3, 128, 1), nn.Linear(128, 2), nn.ModuleList(map(Wide, norms))
    return Task(net)


@pytest.fixture
def apex_calls(monkeypatch):
    import amp_C
    import group_norm_cuda

    calls = []
    names = {group_norm_cuda: ("forward", "backward"), amp_C: ("multi_tensor_adam", "multi_tensor_sgd")}
    for module, name in [(owner, name) for owner in names for name in names[owner]]:
        note = partial(lambda name, kernel, *args: (calls.append(name), kernel(*args))[1], name, getattr(module, name))
        monkeypatch.setattr(module, name, note)
    return calls


@needs_apex
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 2e-2)])
@pytest.mark.parametrize(("backend", "channels_last"), [("eager", True), ("eager", False), ("inductor", True)])
def test_torchs_norm_is_mapped_to_apexs_where_apex_has_a_kernel(
    backend, channels_last, precision, tolerance, apex_calls
):
    options = {"backend": backend, "group_norm": "apex", "channels_last": channels_last}
    make = lambda: wide_task(nn.GroupNorm(32, 128), nn.GroupNorm(8, 128))  # noqa: E731
    fast = compare(make, GPU, options, tolerance, precision=precision)
    fast.assert_fast(GPU)
    assert fast.rewrites["group_norm_apex"] == fast.rewrites["group_norm_silu"] == 1
    assert {"forward", "backward"} == set(apex_calls)
    assert "128 channels in 8 groups" in fast.skipped("group_norm for some layers")


@needs_apex
@pytest.mark.parametrize("group_norm", ["auto", "apex", False])
def test_a_models_own_apex_norm_keeps_its_activation_and_is_traced_without_a_break(group_norm):
    from apex.contrib.group_norm import GroupNorm

    graphs, aot_eager = [], torch._dynamo.lookup_backend("aot_eager")
    options = {
        "group_norm": group_norm,
        "backend": lambda graph, inputs: graphs.append(graph.code) or aot_eager(graph, inputs),
    }
    norms = lambda: [GroupNorm(32, 128, act=act) for act in ("silu", "")]  # noqa: E731
    fast = compare(lambda: wide_task(*norms()).to(memory_format=torch.channels_last), GPU, options, 1e-4)
    fast.assert_fast(GPU)
    op = {"auto": "fastpath.group_norm", "apex": "fastpath.apex_group_norm", False: "apex.group_norm"}[group_norm]
    assert len(graphs) == 2 and all(op in code and "conv2d" in code for code in graphs)
    assert not group_norm or (fast.rewrites["group_norm"], fast.rewrites["group_norm_silu"]) == (2, 1)


OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, weight_decay=0.5),
    "adamw": partial(torch.optim.AdamW, weight_decay=0.5),
    "sgd": partial(torch.optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.5),
}


@needs_apex
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_users_optimizer_runs_on_apex_with_its_decay_its_schedule_and_a_late_weight(name, apex_calls):
    class Late(Scheduled):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].bias.requires_grad_(batch_idx > 2)

    fast = compare(partial(Late, OPTIMIZERS[name]), GPU, {"optimizer": "apex"}, gradient_clip_val=0.5)
    assert fast.rewrites["fused_optimizer_apex"] == 1 and len(apex_calls) == (9 if name == "sgd" else 13)


@needs_apex
def test_sgd_without_momentum_runs_on_apex(apex_calls):
    compare(
        type("Plain", (Task,), {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), 0.05)}),
        GPU,
        {"optimizer": "apex"},
    )
    assert apex_calls == ["multi_tensor_sgd"] * 8


@needs_apex
@pytest.mark.parametrize("apex_first", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_checkpoints_cross_between_apex_and_torch(name, apex_first, apex_calls):
    make, plugins = partial(Scheduled, OPTIMIZERS[name]), [FastPath(backend="eager", optimizer="apex"), None]
    first, second = plugins if apex_first else reversed(plugins)
    fit(make, first, GPU, callbacks=lambda: [ModelCheckpoint(".", "half")], enable_checkpointing=True)
    resumed = fit(make, second, GPU, ckpt_path="half.ckpt", max_epochs=2)
    assert_same_weights(resumed.model, fit(make, None, GPU, max_epochs=2).model)
    assert len(apex_calls) == 8


@needs_apex
@pytest.mark.parametrize("choice", ["auto", "apex"])
def test_the_users_own_apex_optimizer_keeps_working(choice, apex_calls):
    from apex.optimizers import FusedAdam

    fast = compare(partial(Scheduled, FusedAdam), GPU, {"optimizer": choice}, gradient_clip_val=0.5)
    fast.assert_fast(GPU)
    assert len(apex_calls) == 16 and "fused already" in fast.skipped("fused_optimizer")


@needs_apex
def test_what_apex_cannot_do_is_refused_before_the_first_step():
    with pytest.raises(ConfigError, match="amsgrad=True"):
        fit(partial(Scheduled, partial(torch.optim.Adam, amsgrad=True)), FastPath(optimizer="apex"), GPU)
    with pytest.raises(ConfigError, match="CUDA device"):
        fit(Task, FastPath(group_norm="apex"))
