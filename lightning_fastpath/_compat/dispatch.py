"""The dispatcher: its modes, and the operators that have no public name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only"]

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
without_modes = _disable_current_modes

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
TO_COPY = torch.ops.aten._to_copy.default
LINALG_CHECK = torch.ops.aten._linalg_check_errors.default
PACK_SEQUENCES = torch.ops.aten._pack_padded_sequence.default
GROUPED_MATMUL = torch.ops.aten._grouped_mm.default
INDEXED_WRITES = (
    torch.ops.aten.index_put_.default,
    torch.ops.aten.index_put.default,
    torch.ops.aten._index_put_impl_.default,
)
SAVE_RANDOM_STATE, WITH_RANDOM_STATE = run_and_save_rng_state, run_with_rng_state  # in a compiled checkpoint
MATH_ATTENTION_SOFTMAX = torch.ops.aten._safe_softmax.default
CONVOLUTIONS = (torch.ops.aten.convolution, torch.ops.aten._convolution)
EMBEDDINGS = (torch.ops.aten.embedding, torch.ops.aten._embedding_bag)
NATIVE_SILUS = (torch._C._nn.silu, torch._C._nn.silu_)  # type: ignore[attr-defined]
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")


@contextmanager
def literals_start_on_host() -> Iterator[None]:
    """Otherwise a dispatch mode does not see the copy in ``torch.tensor(values, device=...)`` or in ``x[[0, 2]]``."""
    previous = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(previous)


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def has_function_mode() -> bool:
    """Other than the one that only sets a default device."""
    depth = torch._C._len_torch_function_stack()
    return bool(depth) and any(type(torch._C._get_function_stack_at(at)) is not DeviceContext for at in range(depth))


def default_device() -> torch.device | None:
    """Unlike ``get_default_device``, it makes no tensor."""
    for at in reversed(range(torch._C._len_torch_function_stack())):
        if type(mode := torch._C._get_function_stack_at(at)) is DeviceContext:
            return mode.device
    return None


def schema_arguments(op: Any) -> list[torch.Argument]:
    return op._schema.arguments
