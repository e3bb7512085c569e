"""A call into a sub-module, by its dotted path, and the work that it did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


def join_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


@dataclass(frozen=True)
class Call:
    """A call of a sub-module's method, with the calls into other sub-modules that it made."""

    module_path: str
    method: str = "forward"
    children: tuple["Call", ...] = field(default=(), compare=False)

    @property
    def path(self) -> str:
        if self.method == "forward" and self.module_path:
            return self.module_path
        return join_path(self.module_path, self.method)


class Work(NamedTuple):
    cost: float = 0.0  # in launches
    sizes: int = 0  # a hash of those of all results
    values: int = 0  # a hash of the numbers that the host has read
    choices: tuple[bool, ...] = ()  # the truth values that it has read
    operators: int = 0
    copies: float = 0.0  # in launches: what a graph would spend on its inputs and outputs
    calls: int = 1

    @property
    def writes(self) -> float:
        """The part of the cost that grows with the sizes."""
        return self.cost - self.operators

    def followed_by(self, other: "Work") -> "Work":
        sizes, values = hash((self.sizes, other.sizes)), hash((self.values, other.values))
        operators, copies = self.operators + other.operators, self.copies + other.copies
        choices, calls = self.choices + other.choices, self.calls + other.calls
        return Work(self.cost + other.cost, sizes, values, choices, operators, copies, calls)


@dataclass(frozen=True)
class Profile:
    """Of one analysed call."""

    whole: Work = field(default_factory=Work)
    by_module: Mapping[int, Work] = field(default_factory=dict)  # by its id
    path: int = 0  # equal for calls that ran the same operators, at whatever sizes
    numbers_read: int = 0
    untraceable: frozenset[int] = frozenset()  # the modules whose own code a compiler has to step over
