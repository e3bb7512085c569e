"""How much a batch holds, whatever its structure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

_MAX_DEPTH = 4
_TOKEN_DTYPES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class Load:
    samples: int | None = None
    tokens: int | None = None  # padding included
    sample_shape: tuple[int, ...] = ()


def load_of(batch: Any) -> Load:
    """By its first tensor, array or list of texts. Tokens are ``input_ids``, or that tensor if it is 2-D integers."""
    try:
        first = next(_parts(batch, 0), None)
        if first is None:
            return Load()
        ids = batch.get("input_ids", first) if isinstance(batch, Mapping) else first
        is_text = isinstance(ids, Tensor) and ids.dim() == 2 and ids.dtype in _TOKEN_DTYPES
        return Load(len(first), ids.numel() if is_text else None, tuple(getattr(first, "shape", ())[1:]))
    except Exception:  # a metric must not stop a run, and a batch can be any object
        return Load()


def _parts(batch: Any, depth: int) -> Iterator[Any]:
    if isinstance(batch, Tensor) or hasattr(batch, "__array__"):
        yield from [batch] if getattr(batch, "ndim", 0) else []
    elif isinstance(batch, list | tuple) and batch and all(isinstance(item, str) for item in batch):
        yield batch
    elif depth < _MAX_DEPTH:
        for member in _members(batch):
            yield from _parts(member, depth + 1)


def _members(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.values()
    if is_dataclass(batch):
        return [getattr(batch, each.name) for each in fields(batch)]
    return batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()
