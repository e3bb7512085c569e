"""What a backend may return in place of a bare function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Compiled:
    run: Callable[..., Any]
    left_to_eager: set[str]  # the operators that it calls as eager would. Its first run may add to them

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)
