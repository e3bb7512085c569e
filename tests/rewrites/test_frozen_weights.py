import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_fastpath import FastPath
from lightning_fastpath.kernels.recast import Mirror
from tests.training import ConvNet, Task, compare, fit

BF16 = {"precision": "bf16-mixed", "tolerance": 2e-2}


class Distilling(Task):
    def __init__(self, teacher=ConvNet):
        super().__init__()
        self.teacher = teacher().requires_grad_(False)

    def loss(self, x, y):
        return F.mse_loss(self.net(x).float(), self.teacher(x).float() + y)


def test_frozen_weights_are_cast_once(target, monkeypatch):
    marked, mark = [], torch._lazy_clone
    monkeypatch.setattr(torch, "_lazy_clone", lambda tensor: (marked.append(tensor.shape), mark(tensor))[1])
    fast = compare(Distilling, target, **BF16)
    fast.assert_fast(target, "teacher")
    assert fast.rewrites["frozen_weights"] == 8  # weight and bias of three convolutions and the head
    assert len(marked) == (8 if target.accelerator == "cpu" else 0)  # the kernel's own test covers the GPU
    assert all(parameter.dtype == torch.float32 for parameter in fast.model.parameters())


def through_data(teacher):
    teacher.head.bias.data.add_(1.0)


def through_foreach(teacher):
    torch._foreach_add_([teacher.head.bias.data], 1.0)


def by_a_fused_optimizer(teacher):
    bias = teacher.head.bias
    bias.grad = torch.ones_like(bias)
    torch.optim.SGD([bias], lr=1.0, fused=True).step()


def by_new_storage(teacher):
    teacher.head.bias.data = teacher.head.bias + 1


def by_state_dict(teacher):
    state = copy.deepcopy(teacher.state_dict())
    state["head.bias"] += 1
    teacher.load_state_dict(state)


@pytest.mark.parametrize("update", [through_data, through_foreach, by_a_fused_optimizer, by_new_storage, by_state_dict])
def test_a_write_to_a_frozen_weight_is_seen(target, update):
    class Updating(Distilling):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 4:
                update(self.teacher)

    fast = compare(Updating, target, **BF16)
    fast.assert_fast(target, "teacher")
    assert fast.rewrites["frozen_weights"] == 8


def test_a_weight_whose_dtype_the_model_reads_is_not_replaced(target):
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(108, 4, bias=False), nn.Linear(4, 2, bias=False)

        def forward(self, x):
            return self.second(self.first(x.flatten(1))).to(self.second.weight.dtype)

    fast = compare(lambda: Distilling(Reading), target, **BF16)
    fast.assert_fast(target, "teacher")
    assert fast.rewrites["frozen_weights"] == 1


def test_the_casts_are_freed_when_the_fit_ends_and_not_at_a_later_collection(target, monkeypatch):
    def partly_frozen():
        task = Task()
        task.net.stem.requires_grad_(False)
        return task

    casts, mirror = [], Mirror.of
    monkeypatch.setattr(Mirror, "of", lambda weight, cast: casts.append(weakref.ref(cast)) or mirror(weight, cast))
    gc.disable()
    try:
        fast = fit(partly_frozen, FastPath(backend="eager"), target, precision="bf16-mixed")
        assert fast.rewrites["frozen_weights"] == len(casts) and not any(each() is not None for each in casts)
    finally:
        gc.enable()
