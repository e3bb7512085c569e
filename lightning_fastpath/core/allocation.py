"""Keeps CUDA's caching allocator from reserving memory that nothing will use.

A lasting tensor that is made among freed activations keeps a large segment from being returned. Eager would fill that
segment again in the next step, but graphs have a pool of their own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from lightning_fastpath.core.log import swallowing


@contextmanager
def lasting(device: torch.device) -> Iterator[None]:
    """For tensors that outlive the step. The allocator keeps the segments of each stream apart."""
    if device.type != "cuda":
        yield
        return
    current, apart = torch.cuda.current_stream(device), _stream_apart(device)
    apart.wait_stream(current)
    try:
        with torch.cuda.stream(apart):
            yield
    finally:
        current.wait_stream(apart)


def allocated_bytes(device: torch.device) -> int:
    """Several times quicker than ``memory_allocated``, which sorts all statistics first."""
    keeps_count = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
    statistics = torch.cuda.memory_stats_as_nested_dict(device) if keeps_count else {}
    return int(statistics["allocated_bytes"]["all"]["current"]) if statistics else 0


def reserve_in_one_piece(device: torch.device, size: int) -> None:
    """Gaps join only within a segment, and the allocator would make one segment for each large tensor."""
    if size > 0 and torch.cuda.memory_stats(device).get("max_split_size") == -1:  # otherwise it could not be split
        torch.empty(size, dtype=torch.uint8, device=device)


def make_workspaces(device: torch.device) -> None:
    """cuBLAS makes them at the first matmul on each stream and thread, and torch keeps them."""
    with swallowing(RuntimeError, "cuBLAS does not start"):  # the model's own matmuls will say so
        square = torch.ones(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])


@cache
def _stream_apart(device: torch.device) -> torch.cuda.Stream:
    # Torch hands out the same 32 streams of each priority in turn, and no other code should get this one.
    return torch.cuda.Stream(device, priority=-2)
