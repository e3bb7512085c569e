"""Runs the user's own Adam, AdamW or SGD on our kernel or on torch's fused ones.

The ``fused`` flag is set only for the length of one update. So schedulers, clipping, the gradient scaler
and checkpoints all see the optimizer as the user made it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_fastpath._compat.optim import gather, replace_gather, restore_gather
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.core.allocation import lasting
from lightning_fastpath.core.log import logger
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.kernels.optimizer import Adjustment, clip_factor
from lightning_fastpath.optim import eligibility
from lightning_fastpath.optim.group_guard import GroupGuard

_DTYPES = {
    "cuda": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "cpu": (torch.float32, torch.float64),  # the CPU's 16-bit SGD skips elements
}


class FusedOptimizer:
    def __init__(self, optimizer: Optimizer, own_kernel: bool) -> None:
        self.optimizer, self._own_kernel = optimizer, own_kernel
        self.has_fused = self.has_adjusted = False
        self._is_off = self._is_first_update = False
        self._adjustment: Adjustment | None = None
        self._under_way = Adjustment()
        self._clip: Tensor | None = None
        self.last_obstacle: Reason | None = None
        self.kernel_fault: Reason | None = None  # why torch's kernel stands in for ours
        self._guards: dict[int, GroupGuard] = {}  # by group
        self._changed: list[tuple[dict[str, Any], bool | None]] = []
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(lambda *_: self._restore_flags()),
            optimizer.register_load_state_dict_post_hook(lambda _: self._guards.clear()),
            optimizer.register_state_dict_post_hook(self._as_if_unfused),
        ]

    def can_adjust(self) -> bool:
        """Whether our kernel will update every weight that now has a gradient."""
        with named_range("optimizer guards"):
            self._review()
        guards = [self._guards.get(id(group)) for group in self.optimizer.param_groups]
        devices = {each.kernel.device for each in guards if each and each.kernel}
        return len(devices) == 1 and all(each and (each.kernel or each.is_idle) for each in guards)

    def adjust_next_update(self, adjustment: Adjustment) -> None:
        """Once ``can_adjust`` has agreed."""
        self._adjustment = adjustment

    @property
    def will_adjust(self) -> bool:
        return self._adjustment is not None

    def switch_off(self, is_off: bool) -> None:
        """While eager is being timed."""
        self._is_off = is_off

    def remove(self) -> None:
        self._restore_flags()
        self._guards.clear()
        for handle in self._handles:
            handle.remove()
        for group in self.optimizer.param_groups:
            self._place_counters(group, fused=False)

    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._set_flags()
            return None

        def closure_then_flags() -> Any:  # the gradients exist only after the closure
            loss = closure()
            self._set_flags()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_flags}

    def _review(self) -> None:
        for group in self.optimizer.param_groups:
            if group["fused"] is not None:
                self._guards.pop(id(group), None)
            elif self._is_off:
                if self._guards.pop(id(group), None):
                    self._place_counters(group, fused=False)
            elif id(group) not in self._guards or not self._guards[id(group)].holds():
                self._guards.pop(id(group), None)
                obstacle = eligibility.obstacle(self.optimizer, group, _DTYPES) or self._late_gradient(group)
                self._place_counters(group, fused=obstacle is None)
                if obstacle is None:
                    self._guards[id(group)] = GroupGuard(self.optimizer, group, self._own_kernel)
                    self.kernel_fault = self._guards[id(group)].kernel_fault or self.kernel_fault
                elif obstacle != self.last_obstacle:
                    self.last_obstacle = obstacle
                    logger.debug("%s: a group is not fused (%s)", type(self.optimizer).__name__, str(obstacle))

    def _set_flags(self) -> None:
        self._restore_flags()
        adjustment, self._adjustment = self._adjustment, None
        if adjustment is None:
            with named_range("optimizer guards"):
                self._review()
        on_kernel = []
        for group in self.optimizer.param_groups:
            if guard := self._guards.get(id(group)):
                self._changed.append((group, group["foreach"]))
                group.update(fused=True, foreach=False)
                if guard.kernel:
                    guard.kernel.take(guard.gradients())
                    on_kernel.append(guard.kernel)
        self._under_way = adjustment or Adjustment()
        self._clip = clip_factor(on_kernel, adjustment) if adjustment else None
        self._is_first_update = not self.has_fused
        self.has_fused |= bool(self._changed)
        self.has_adjusted |= adjustment is not None
        replace_gather(self.optimizer, self._gather_or_update)

    def _restore_flags(self) -> None:
        restore_gather(self.optimizer)
        while self._changed:
            group, foreach = self._changed.pop()
            group.update(fused=None, foreach=foreach)

    def _gather_or_update(self, group: dict[str, Any], *lists: Any) -> Any:
        """In place of torch's gathering, after which it finds nothing left to update."""
        guard = self._guards.get(id(group))
        with named_range("optimizer"):
            if guard and guard.kernel:
                guard.kernel.update(group, self._under_way, self._clip)
            elif not guard or not guard.update_with_torch():
                makes_state = guard and not guard.is_idle and self._is_first_update
                with lasting(group["params"][0].device) if makes_state else nullcontext():
                    return gather(self.optimizer, group, *lists)
        return False

    def _late_gradient(self, group: dict[str, Any]) -> Reason | None:
        states = (self.optimizer.state.get(each, {}) for each in group["params"] if each.grad is not None)
        has_momentum = {state.get("momentum_buffer") is not None for state in states}
        return Code.LATE_GRADIENT() if len(has_momentum) > 1 else None

    def _place_counters(self, group: dict[str, Any], fused: bool) -> None:
        """Fused kernels count steps in fp32 beside the weight. The others count on the host."""
        if group["fused"] or (not fused and group.get("capturable")):
            return
        for parameter in group["params"]:
            state = self.optimizer.state.get(parameter, {})
            if isinstance(step := state.get("step"), Tensor):
                on_host = parameter.is_cpu or not fused
                if step.is_cpu != on_host or (fused and step.dtype != torch.float32):
                    state["step"] = step.to("cpu" if on_host else parameter.device, torch.float32)

    def _as_if_unfused(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        self._restore_flags()  # still set only if an update has raised
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            saved_group.update(fused=group["fused"], foreach=group["foreach"])
            if not group["fused"] and not group.get("capturable"):
                for index in saved_group["params"]:
                    if isinstance((state := saved["state"].get(index, {})).get("step"), Tensor):
                        saved["state"][index] = {**state, "step": state["step"].cpu()}
