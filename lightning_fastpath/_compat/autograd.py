"""The state of the autograd engine."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

gradient_hooks = attrgetter("_backward_hooks")  # of a tensor: a dict, or None
post_accumulate_hooks = attrgetter("_post_accumulate_grad_hooks")
NODE_ENTRIES = ("apply", "apply_boxed")  # the methods of a custom function's node, one of which the engine calls


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_accumulating_backward() -> bool:
    """In a plain ``backward()``, and not in ``grad()`` or ``backward(inputs=...)``."""
    return in_backward() and torch.autograd._is_checkpoint_valid()


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def native_apply(function: type) -> Callable[..., Any]:
    """``Function.apply`` without its Python part, which looks each argument over for function transforms."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether the backward pass that is running has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def function_of(node: Any) -> Any:
    """The ``autograd.Function`` that made this node."""
    return node._forward_cls


def has_packed_tensors(node: Any) -> bool:
    """Whether saved-tensor hooks, as those of a checkpoint, stand for something that the node has saved."""
    found = (getattr(node, name) for name in _saved_names(node.__class__))
    saved = chain.from_iterable(each if isinstance(each, tuple) else [each] for each in found)
    return any(each is not None and each.unpack_hook is not None for each in saved)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_compiled(node: Any) -> bool:
    """Whether AOTAutograd has made this custom function's node."""
    return hasattr(function_of(node), "_aot_id")
