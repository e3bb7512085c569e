"""Release 0.1.0 pickled an accelerated module's own ``forward`` attribute as a call of this function."""

from typing import Any


def _first(value: Any) -> Any:
    return value
