"""The caching allocator's pools."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def allocating_from(pool: Any, device_index: int) -> Iterator[None]:
    """On this thread. The pool is never released."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device_index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device_index, pool)


@contextmanager
def borrowing(pool: Any, device_index: int) -> Iterator[None]:
    """Allocates on this thread from a pool that graphs hold, and leaves it to them."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device_index, pool)
    try:
        yield
    finally:
        leave_capture_pool(pool, device_index)


def leave_capture_pool(pool: Any, device_index: int) -> None:
    """Do what ``capture_end`` leaves undone when it raises."""
    torch._C._cuda_endAllocateToPool(device_index, pool)
    torch._C._cuda_releasePool(device_index, pool)


def is_refused_synchronization(error: BaseException) -> bool:
    """During a capture, by CUDA or by torch, which has no class for it."""
    refusals = ("not permitted when stream is capturing", "Cannot copy between CPU and CUDA")
    return any(words in str(error) for words in refusals)


def device_wide_calls() -> list[tuple[dict[str, Any], str]]:
    """Where torch keeps the functions behind ``synchronize`` and ``empty_cache``."""
    names = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice", "_accelerator_emptyCache")
    return [(vars(torch._C), name) for name in names if name in vars(torch._C)]


def other_allocator() -> str | None:
    """The name of what is in use instead of torch's own caching allocator. It does not start CUDA."""
    is_enabled = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)  # not in torch 2.11
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0") or not is_enabled():
        return "no caching"
    backend = torch.cuda.get_allocator_backend()
    return None if backend == "native" else backend


def is_on_side_stream(device: torch.device) -> bool:
    """Many times quicker than making two ``Stream`` objects."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return bool(torch._C._cuda_getCurrentRawStream(index))
