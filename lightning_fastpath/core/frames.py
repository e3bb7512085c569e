"""Room on Python's stack for long work with deep calls."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_SLOTS = 1 << 16


def with_deep_stack(function: Function) -> Function:
    """CPython maps memory for frames 16 KiB at a time, and unmaps it when the first frame in it returns.

    So a loop at the edge makes two system calls for each call of its own, which can double the time of an analysis.
    A frame of just over 512 KiB gets a whole MiB, and leaves the rest to all that it calls. That takes too long for a
    steady step.
    """
    code = function.__code__
    function.__code__ = code.replace(co_stacksize=code.co_stacksize + _SLOTS)
    return function
