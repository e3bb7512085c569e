"""Which of a program's compiled graphs have been verified. A subgraph is one graph that Dynamo has traced."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction


class UnverifiedGraph(Exception):
    """A fullgraph program has stopped before unverified code. Dynamo applies side effects only after that code."""


class VerifiedGraphs:
    """Until it is sealed, every subgraph that runs is admitted. After that, any other runs as it was traced."""

    def __init__(self) -> None:
        self.is_sealed = False
        self.met_unverified = False
        self.last_subgraph: int | None = None  # the serial number of the last one that ran
        self.left_to_eager: set[str] = set()  # operators, and lines at graph breaks
        self._unreached: frozenset[int] = frozenset()
        self._admitted: dict[Hashable, frozenset[int]] = {}  # each with the unreached gradients of its verification

    def begin(self, unreached: frozenset[int]) -> None:
        """Forget what has run so far. ``unreached`` are the gradients that eager does not give on the sample."""
        self._unreached, self._admitted = unreached, {}

    def seal(self) -> None:
        self.is_sealed = True

    def inherit(self, earlier: "VerifiedGraphs") -> None:
        self._admitted = earlier._admitted | self._admitted

    def admits(self, key: Hashable) -> bool:
        if not self.is_sealed:
            self._admitted[key] = self._unreached
        return key in self._admitted

    def note_unverified(self) -> None:
        self.met_unverified = True

    def note_forward(self) -> None:
        self.last_subgraph = None

    def note_subgraph(self, subgraph: int) -> None:
        self.last_subgraph = subgraph

    def note_left_to_eager(self, names: set[str]) -> None:
        self.left_to_eager |= names

    def unreached(self, fullgraph: bool) -> frozenset[int]:
        """Each fullgraph has its own path, and so its own unreached gradients."""
        if not fullgraph:
            return self._unreached
        return frozenset() if self.last_subgraph is None else self._admitted[self.last_subgraph]

    def check_backward(self, subgraph: int, results: Sequence[Any]) -> None:
        """Stop a backward pass that leaves out other results than a verified one: it would give zeros for them."""
        nodes = dict.fromkeys(result.grad_fn for result in results if isinstance(result, Tensor))
        for index, node in enumerate(nodes):
            if isinstance(node, BackwardCFunction):
                node.register_prehook(partial(self._check_use, subgraph, index))

    def _check_use(self, subgraph: int, node: int, gradients: Sequence[Tensor | None]) -> None:
        if not self.admits((subgraph, node, *[gradient is None for gradient in gradients])):
            self.note_unverified()
            raise RuntimeError("it uses other results of a block than when it was verified")
