"""What the ranks of a run ask each other."""

from typing import Any, TypeVar

import torch

from lightning_fastpath._compat.distributed import is_distributed

T = TypeVar("T")


def world_size() -> int:
    return torch.distributed.get_world_size() if is_distributed() else 1


def rank() -> int:
    return torch.distributed.get_rank() if is_distributed() else 0


def gathered(value: T) -> list[T]:
    """A collective, which waits for the device. Each rank has to run it, whatever it has decided."""
    values: list[Any] = [None] * world_size()
    torch.distributed.all_gather_object(values, value)
    return values
