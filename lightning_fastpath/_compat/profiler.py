"""Named ranges that cost nothing while no profiler runs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_NOTHING = nullcontext()


def named_range(name: str) -> AbstractContextManager[Any]:
    """Unlike ``record_function`` it issues no operator, which a dispatch mode would see."""
    if not torch.autograd._profiler_enabled():
        return _NOTHING
    return torch._C._profiler._RecordFunctionFast(f"FastPath: {name}")
