"""What a plan was made for."""

import hashlib

import torch
from torch import nn

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.core import members
from lightning_fastpath.core.precision import dtype_name
from lightning_fastpath.metrics.environment import environment
from lightning_fastpath.tune.plans import SEARCHED, Choice


def model_hash(root: nn.Module) -> str:
    weights = [
        (name, "lazy" if nn.parameter.is_lazy(each) else (tuple(each.shape), each.dtype, each.requires_grad))
        for name, each in members.named_parameters(root)
    ]
    return hashlib.sha256(repr(weights).encode()).hexdigest()[:16]


def hardware(device: torch.device) -> dict[str, str | int | None]:
    found = environment(device)
    return {key: found[key] for key in ("device", "torch", *(["cores"] if device.type == "cpu" else []))}


def inputs_of(inputs: CallInputs) -> str:
    tensors = ", ".join(f"{dtype_name(each.dtype)}{list(each.shape)}" for each in inputs.tensors)
    autocast = inputs.global_state.autocast
    return f"{tensors} under {dtype_name(autocast)} autocast" if autocast else tensors


def chosen(options: RegionOptions, choice: Choice) -> RegionOptions:
    return options.changed({name: getattr(choice, name) for name in open_options(options)})


def open_options(options: RegionOptions) -> list[str]:
    """``backend_options`` tie a region to the backend that they are for."""
    names = [name for name in SEARCHED if getattr(options, name, "auto") == "auto"]
    return [name for name in names if name != "backend" or not options.backend_options]
