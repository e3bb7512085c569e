"""What the A/B test can switch off: regions by their paths, and the optimizer."""

from collections.abc import Mapping
from typing import TypeVar

from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.metrics.environment import environment
from lightning_fastpath.optim.optimizers import Optimizers
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.engine import Engine
from lightning_fastpath.tune.ab_schedule import OPTIMIZER

T = TypeVar("T")

_ALL_REGIONS = "(regions)"  # a part that is not one region's path
_MAX_PARTS = 4


class Parts:
    def __init__(self, engine: Engine, optimizers: Optimizers, context: Context, why_untimed: Reason | None) -> None:
        self.why_untimed = why_untimed
        self._engine, self._optimizers, self._context = engine, optimizers, context

    def applied(self) -> tuple[list[str], frozenset[str]]:
        """Those that "auto" chose, and those that the user named."""
        applied = self._engine.applied()
        if sum(not named for named in applied.values()) > _MAX_PARTS:
            applied = {**{path: True for path, named in applied.items() if named}, _ALL_REGIONS: False}
        if self._optimizers.is_applied:
            applied[OPTIMIZER] = self._optimizers.is_named
        named_parts = frozenset(part for part, named in applied.items() if named)
        return [part for part in applied if part not in named_parts], named_parts

    def setup(self) -> object:
        """What a verdict is about, in a form that is the same in another process."""
        droppable, named = self.applied()
        machine = environment(self._context.device)
        return machine, droppable, sorted(named), self._engine.workload(), self._optimizers.report()

    def why_not_test(self, eager_steps: int) -> Reason | None:
        return self._context.payback.why_not_test(eager_steps)

    def switch_off(self, parts: frozenset[str]) -> None:
        self._engine.switch_off(self._by_path(dict.fromkeys(parts)))
        self._optimizers.switch_off(OPTIMIZER in parts)

    def drop(self, reasons: Mapping[str, Reason]) -> None:
        """All others are switched on."""
        self._optimizers.switch_off(False)
        if OPTIMIZER in reasons:
            self._optimizers.drop(reasons[OPTIMIZER])
        by_path = self._by_path(reasons)
        self._engine.drop(by_path)
        self._context.tuning.on_dropped(by_path.keys(), optimizer=OPTIMIZER in reasons)

    def _by_path(self, by_part: Mapping[str, T]) -> dict[str, T]:
        applied = self._engine.applied().items()
        parts = {path: path if named or path in by_part else _ALL_REGIONS for path, named in applied}
        return {path: by_part[part] for path, part in parts.items() if part in by_part}
