"""What a module really has. Its own ``parameters()`` may be overridden to list only those that are trained."""

from collections.abc import Iterator

import torch
from torch import nn

Convolution = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d  # of images or volumes


def named_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return nn.Module.named_parameters(module)


def parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    return (parameter for _, parameter in named_parameters(module))


def has_parameters(module: nn.Module) -> bool:
    return next(parameters(module), None) is not None


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def device_of(module: nn.Module) -> torch.device:
    return next(parameters(module)).device
