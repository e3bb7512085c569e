"""How much each module did in a call, at which sizes, and which values the host read meanwhile."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from torch import Tensor

from lightning_fastpath.core.calls import Profile, Work

_ELEMENTS_PER_LAUNCH = 1 << 21  # that a GPU writes in about the time of one
_unique = count()

Mark = tuple[int, int, int]


class WorkLog:
    def __init__(self) -> None:
        self._by_module: dict[int, Work] = {}  # by its id
        self._operators: list[Any] = []
        self._sizes: list[int] = []
        self._costs: list[float] = []
        self._values: list[object] = []
        self._choices: list[bool] = []
        self._untraceable: set[int] = set()
        self._unclaimed = -1  # the index of an untraceable operator whose module has not yet returned

    def note_operator(self, op: Any, outputs: Sequence[Tensor]) -> None:
        if not op.is_view:
            self._operators.append(op)
            self._sizes.append(hash(tuple([tensor.shape for tensor in outputs])))
            self._costs.append(1 + sum(tensor.numel() for tensor in outputs) / _ELEMENTS_PER_LAUNCH)

    def note_read(self, value: object) -> None:
        self._choices.append(value) if type(value) is bool else self._values.append(value)

    def note_uncapturable(self) -> None:
        """It counts as a value that is never the same."""
        self._values.append(next(_unique))

    def note_untraceable(self) -> None:
        self._unclaimed = len(self._operators) - 1

    def mark(self) -> Mark:
        return len(self._operators), len(self._values), len(self._choices)

    def since(self, mark: Mark) -> Work:
        operators, values, choices = mark
        sizes, read = hash(tuple(self._sizes[operators:])), hash(tuple(self._values[values:]))
        return Work(
            sum(self._costs[operators:]), sizes, read, tuple(self._choices[choices:]), len(self._costs) - operators
        )

    def note_module(self, module: object, mark: Mark, boundary: Sequence[Tensor]) -> None:
        """``boundary`` are its inputs and outputs. Each is copied, and so is its gradient."""
        copies = 2 * sum(map(Tensor.numel, boundary)) / _ELEMENTS_PER_LAUNCH
        work, earlier = self.since(mark)._replace(copies=copies), self._by_module.get(id(module))
        self._by_module[id(module)] = earlier.followed_by(work) if earlier else work
        if self._unclaimed >= mark[0]:
            self._untraceable.add(id(module))
            self._unclaimed = -1

    def profile(self) -> Profile:
        path, untraceable = hash(tuple(self._operators)), frozenset(self._untraceable)
        return Profile(self.since((0, 0, 0)), self._by_module, path, len(self._values), untraceable)
