"""Which operators involve the host, so that a CUDA graph cannot simply hold them."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lightning_fastpath._compat import dispatch

aten = torch.ops.aten
COPIES = (dispatch.TO_COPY, aten.copy_.default)
INDEXING = (aten.index.Tensor, *dispatch.INDEXED_WRITES)
_READS_BACK = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_MASKS = (torch.bool, torch.uint8)
_EXPORTS = {name: getattr(Tensor, name) for name in ("tolist", "numpy")}  # the dispatcher does not see these


@dataclass
class HostWork:
    """What a capture has to know of it."""

    is_present: bool = False
    draws_random: bool = False
    rewinds_random: bool = False  # as an activation checkpoint with dropout does
    inputs: list[int] = field(default_factory=list)  # on the host, and used. A graph holds only for their values
    tensors: list[Tensor] = field(default_factory=list)  # the same, of the model's own


def is_on_host(tensor: Tensor, device_type: str) -> bool:
    return tensor.is_cpu and device_type != "cpu"


def reads_back(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether values decide a number that it returns, a shape, or an exception."""
    if op is aten.index.Tensor:
        return _has_mask(args[1])
    return op in (dispatch.LINALG_CHECK, dispatch.PACK_SEQUENCES) or not (
        _READS_BACK.isdisjoint(op.tags) or kwargs.get("output_size")
    )


def copies_to_host(op: Any, args: Sequence[Any], result: Any) -> bool:
    return op in COPIES and result.is_cpu and not args[op is not dispatch.TO_COPY].is_cpu


def waits_inside(op: Any, args: Sequence[Any]) -> bool:
    """Operators that are known to wait for the device, though their results do not show it."""
    if op in dispatch.INDEXED_WRITES:
        return _has_mask(args[1]) and not (args[2].is_cpu and args[2].numel() == 1 and len(args[1]) == 1)
    return cannot_be_traced(op, args)


def cannot_be_traced(op: Any, args: Sequence[Any]) -> bool:
    """It loops over values on the host. Under a compiler it raises, or a library does that loop in Python."""
    return op is dispatch.GROUPED_MATMUL and args[0].dtype != torch.bfloat16


def fingerprint(value: Any) -> object:
    """Of what the host has learnt from an operator's result: a number, the values on the host, or a shape."""
    if isinstance(value, list | tuple):
        return tuple(map(fingerprint, value))
    return tuple(value.shape) if isinstance(value, Tensor) else repr(value)


def digest(tensor: Tensor) -> bytes:
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return hashlib.sha1(_EXPORTS["numpy"](values.view(torch.uint8)), usedforsecurity=False).digest()


@contextmanager
def hearing_exports(note: Callable[[Tensor], None]) -> Iterator[None]:
    """Calls ``note`` with each CPU tensor whose values this thread takes into Python or NumPy."""
    thread = threading.get_ident()

    def heard(native: Callable[..., Any]) -> Any:
        def export(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_cpu and threading.get_ident() == thread:
                note(tensor)
            return native(tensor, *args, **kwargs)

        return torch.compiler.disable(export)

    exports = {name: heard(native) for name, native in _EXPORTS.items()}
    with patch.multiple(Tensor, **exports):
        yield


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in _MASKS for index in indices)
