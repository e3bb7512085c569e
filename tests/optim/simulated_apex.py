"""APEX's optimizer kernels, for a machine without them."""

import sys
import types

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from lightning_fastpath.optim import apex


def install(patch):
    """Its two entry points on a CPU. Like the real ones, they write to no gradient and bump no version."""

    def multi_tensor_adam(chunk, flag, tensors, lr, beta1, beta2, eps, step, decoupled, corrected, weight_decay):
        gradients, weights, *moments = ([each.data for each in own] for own in tensors)
        steps = [torch.tensor(step - 1.0) for _ in weights]
        numbers = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": bool(decoupled), "fused": True}
        adam(weights, gradients, *moments, [], steps, **numbers, **flags)

    def multi_tensor_sgd(chunk, flag, tensors, weight_decay, momentum, dampening, lr, nesterov, is_new, *_):
        gradients, weights, buffers = ([each.data for each in own] for own in tensors)
        made = [None] * len(buffers) if is_new else buffers
        numbers = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "dampening": dampening}
        sgd(weights, gradients, made if momentum else [], fused=True, nesterov=nesterov, maximize=False, **numbers)
        for buffer, value in zip(buffers, made, strict=True):
            buffer.copy_(value)

    module = types.SimpleNamespace(multi_tensor_adam=multi_tensor_adam, multi_tensor_sgd=multi_tensor_sgd)
    patch.setitem(sys.modules, "amp_C", module)
    patch.setitem(apex._DTYPES, "cpu", (torch.float32,))
    patch.setattr("lightning_fastpath.runtime.options.require_apex", lambda *_: None)
