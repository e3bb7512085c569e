"""Torch's RNNs list their weights a second time, and cuDNN wants them in one piece of memory."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.tensors import storage_id

WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")  # keys of an RNN's __dict__
CUDNN_RNN = torch.ops.aten._cudnn_rnn.default
_flatten = torch._cudnn_rnn_flatten_weight


def weight_list_swaps(rnn: nn.RNNBase, substitutes: Mapping[int, Tensor]) -> list[tuple[dict[str, Any], str, Any]]:
    """Without them, it would take stand-ins for new weights, and move them."""
    weights = [substitutes.get(id(weight), weight) for weight in rnn._flat_weights]
    references = [None if weight is None else weakref.ref(weight) for weight in weights]
    return [(vars(rnn), name, value) for name, value in zip(WEIGHT_LISTS, (weights, references), strict=True)]


def _flatten_unless_flat(weights: Sequence[Tensor], *arguments: Any) -> None:
    if len(set(map(storage_id, weights))) > 1:
        _flatten(list(weights), *arguments)


# `flatten_parameters`, which many models call in `forward`, moves the weights even if they are in one piece.
KEEP_FLAT_WEIGHTS = (vars(torch), "_cudnn_rnn_flatten_weight", _flatten_unless_flat)
