"""How much a batch holds, whatever its structure."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fastpath.core.log import log_swallowed

_MAX_DEPTH = 4
_SEQUENCES = (list, tuple)
_TOKEN_DTYPES = (torch.int64, torch.int32)


class Load(NamedTuple):
    samples: int | None = None
    tokens: int | None = None  # padding included
    sample_shape: tuple[int, ...] = ()


def load_of(batch: Any) -> Load:
    """By its first tensor, array or list of texts. Tokens are ``input_ids``, or that tensor if it is 2-D integers."""
    try:
        if isinstance(graphs := getattr(batch, "num_graphs", None), int):  # its tensors' rows are nodes or edges
            return Load(graphs)
        first: Any = _first_part(batch, 0)
        if first is None:
            return Load()
        ids = batch.get("input_ids", first) if hasattr(batch, "get") else first
        is_text = isinstance(ids, Tensor) and ids.dtype in _TOKEN_DTYPES and ids.dim() == 2
        shape = (len(first),) if isinstance(first, _SEQUENCES) else tuple(first.shape)
        return Load(shape[0], ids.numel() if is_text else None, shape[1:])
    except Exception as error:  # a metric must not stop a run, and a batch can be any object
        log_swallowed("the size of a batch cannot be read", error)
        return Load()


def _first_part(batch: Any, depth: int) -> Any:
    if hasattr(batch, "__array__"):
        return batch if getattr(batch, "ndim", 0) else None
    if isinstance(batch, _SEQUENCES) and batch and all(isinstance(item, str) for item in batch):
        return batch
    for member in _members(batch) if depth < _MAX_DEPTH else ():
        if (part := _first_part(member, depth + 1)) is not None:
            return part
    return None


def _members(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, type):
        return ()
    if is_dataclass(batch):
        return [getattr(batch, each.name) for each in fields(batch)]
    return batch if isinstance(batch, _SEQUENCES) else getattr(batch, "__dict__", {}).values()
