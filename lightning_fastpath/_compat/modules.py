"""The tables inside an ``nn.Module``."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"  # keys of a module's __dict__
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", *BACKWARD_HOOKS)
MODULE_CALL = nn.Module._call_impl.__code__  # it runs once for each call of a module, which is its `self`

parameter_table = attrgetter(PARAMETERS)
buffer_table = attrgetter(BUFFERS)
module_table = attrgetter(MODULES)
_global_hooks = attrgetter(*(f"_global{name}" for name in HOOKS))


def has_global_hooks() -> bool:
    return any(_global_hooks(torch_module))


def around_call(module: nn.Module, wrapper: Callable[..., Any]) -> tuple[dict[str, Any], str, Any]:
    """A swap that sends calls to ``wrapper(call, *args, **kwargs)``. Not a hook: some layers look for hooks."""
    return vars(module), "_call_impl", partial(wrapper, module._call_impl)


def is_precompiled(module: nn.Module) -> bool:
    """Whether the user has compiled or scripted this module."""
    return (
        isinstance(module, torch.jit.ScriptModule | torch._dynamo.OptimizedModule)
        or module._compiled_call_impl is not None
    )


def uncompiled(module: object) -> object:
    """What ``torch.compile`` has wrapped, if it has."""
    return getattr(module, "_orig_mod", module)


class ConvolutionMixin:
    """Override ``fastpath_convolve`` to see the operands of a Conv2d or Conv3d, whatever its ``forward`` does."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.fastpath_convolve(input, weight, bias)

    def fastpath_convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
