"""The optimizers of one run: which are fused, and why the others are not."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch

from lightning_fastpath import kernels
from lightning_fastpath.core.log import StateMachine
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.kernels.optimizer import compile_ahead
from lightning_fastpath.optim import replicas
from lightning_fastpath.optim.apex import ApexOptimizer, why_not_on_apex
from lightning_fastpath.optim.eligibility import why_not_fusable
from lightning_fastpath.optim.fused import FusedOptimizer
from lightning_fastpath.records import Decision, RewriteRecord


@dataclass(frozen=True)
class Unfused:
    reason: Reason | None = None


OptimizerState = Unfused | FusedOptimizer | ApexOptimizer


class Optimizers:
    def __init__(self, choice: str | Literal[False], ranks: int) -> None:
        self._choice, self._ranks = choice, ranks
        self._machines: dict[Any, StateMachine[OptimizerState]] = {}

    def adopt(self, optimizer: Any, is_worthwhile: bool) -> None:
        """All ranks do so together. One that has been adopted is left as it is."""
        if optimizer not in self._machines:
            state = self._fuse(optimizer, is_worthwhile)
            machine = self._machines[optimizer] = StateMachine[OptimizerState](type(optimizer).__name__, Unfused())
            if self._choice:
                machine.move(state, state.reason if isinstance(state, Unfused) else f"optimizer={self._choice!r}")

    def first_step_begins(self, device: torch.device) -> None:
        if self._choice == "auto" and self._ranks == 1 and kernels.on_gpu(device.type):
            compile_ahead(device)

    def fused(self, optimizer: Any) -> FusedOptimizer | None:
        machine = self._machines.get(optimizer)
        return machine.state if machine and isinstance(machine.state, FusedOptimizer) else None

    @property
    def is_named(self) -> bool:
        return self._choice != "auto"

    @property
    def is_applied(self) -> bool:
        """In a way that can be switched off. Not among ranks, each of which would go by its own clock."""
        return self._ranks == 1 and any(fused.has_fused for fused in self._all_fused())

    def switch_off(self, is_off: bool) -> None:
        for fused in self._all_fused():
            fused.switch_off(is_off)

    def drop(self, reason: Reason) -> None:
        for machine in self._machines.values():
            if isinstance(machine.state, FusedOptimizer):
                machine.state.remove()
                machine.move(Unfused(reason), reason)

    def close(self) -> None:
        for machine in self._machines.values():
            if not isinstance(machine.state, Unfused):
                machine.state.remove()

    def report(self) -> tuple[list[RewriteRecord], list[Decision]]:
        counts, skipped = Counter[str](), []
        for optimizer, machine in self._machines.items():
            name, state = type(optimizer).__name__, machine.state
            if isinstance(state, Unfused):
                skipped += [state.reason.decision(name, "fused_optimizer")] if state.reason else []
                continue
            counts["fused_optimizer"] += state.has_fused
            if isinstance(state, ApexOptimizer):
                counts["fused_optimizer_apex"] += state.has_fused
            else:
                counts["folded_clipping"] += state.has_adjusted
                skipped += [state.kernel_fault.decision(name, "our optimizer kernel")] if state.kernel_fault else []
            if state.last_obstacle:
                what = "fused_optimizer for some updates" if state.has_fused else "fused_optimizer"
                skipped.append(state.last_obstacle.decision(name, what))
        return [RewriteRecord(*pair) for pair in (+counts).items()], skipped

    def _all_fused(self) -> list[FusedOptimizer]:
        return [fused for fused in map(self.fused, self._machines) if fused]

    def _fuse(self, optimizer: Any, is_worthwhile: bool) -> OptimizerState:
        refusal, has_replicas = self._refusal(optimizer, is_worthwhile), self._ranks > 1
        kernel = None if refusal else "apex" if self._choice == "apex" else "torch"
        is_agreed = not has_replicas or replicas.all_choose(kernel, self._ranks)
        if refusal or not is_agreed:
            return refusal or Unfused(Code.OTHER_RANK())
        if kernel == "apex":
            return ApexOptimizer(optimizer, has_replicas)
        return FusedOptimizer(optimizer, self._choice == "auto", has_replicas)

    def _refusal(self, optimizer: Any, is_worthwhile: bool) -> Unfused | None:
        """This rank's own."""
        if not (choice := self._choice):
            return Unfused()
        if choice == "auto" and not is_worthwhile:
            return Unfused(Code.PLAN_UNFUSED())
        reason = why_not_fusable(optimizer)
        if choice == "apex":
            reason = next(filter(None, map(why_not_on_apex, optimizer.param_groups)), reason)
        if reason and reason.code is not Code.ALREADY_FUSED and choice != "auto":
            raise ConfigError(f'`optimizer="{choice}"` cannot be honoured: {reason}. Use `optimizer="auto"`.')
        return Unfused(reason) if reason else None
