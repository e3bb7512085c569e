"""The caching allocator's pools."""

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


def leave_capture_pool(pool: Any, device_index: int) -> None:
    """Do what ``capture_end`` leaves undone when it raises."""
    torch._C._cuda_endAllocateToPool(device_index, pool)
    torch._C._cuda_releasePool(device_index, pool)


def is_refused_synchronization(error: BaseException) -> bool:
    """Under ``set_sync_debug_mode("error")``. Torch has no class for it."""
    return "synchronizing CUDA operation" in str(error)
