"""What the trials of one program have covered of its compiled code."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction


class UnverifiedGraph(Exception):
    """A whole program has stopped before code that no trial has covered. Dynamo applies side effects only after it."""


@dataclass
class VerifiedGraphs:
    """A piece is one compiled graph. Outside a trial, a block's piece that is not covered runs as it was traced."""

    on_trial: bool = True
    unreached: frozenset[int] = frozenset()  # the gradients that eager does not give on the path of the trial
    tried: dict[Hashable, frozenset[int]] = field(default_factory=dict)  # each with ``unreached`` of its trial
    met_untried: bool = False
    last_piece: int | None = None  # the serial number of the last one that ran
    left_to_eager: set[str] = field(default_factory=set)  # operators

    def covers(self, key: Hashable) -> bool:
        """A trial covers all that it asks about."""
        if self.on_trial:
            self.tried[key] = self.unreached
        return key in self.tried

    def watch_results(self, piece: int, results: Sequence[Any]) -> None:
        """Stop a backward pass that leaves out other results than a trial did: the piece would give zeros for them."""
        nodes = dict.fromkeys(result.grad_fn for result in results if isinstance(result, Tensor))
        for index, node in enumerate(nodes):
            if isinstance(node, BackwardCFunction):
                node.register_prehook(partial(self._check_use, piece, index))

    def _check_use(self, piece: int, node: int, gradients: Sequence[Tensor | None]) -> None:
        if not self.covers((piece, node, *[gradient is None for gradient in gradients])):
            self.met_untried = True
            raise RuntimeError("it uses other results of a block than in its trials")
