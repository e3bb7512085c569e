"""Any other torch.compile backend."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any


def create(backend: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """The backend gets its options the way torch.compile hands them over."""
    return partial(backend, options=dict(options)) if options else backend
