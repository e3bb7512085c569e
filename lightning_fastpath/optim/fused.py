"""Runs the user's own Adam, AdamW or SGD on our kernel or on torch's fused ones.

It takes the place of the part of ``step`` that gathers a group's tensors, and sets no flag and no step hook. So
schedulers, hooks, clipping, the gradient scaler and checkpoints all see the optimizer as the user made it.
"""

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
from lightning_fastpath.optim import eligibility, replicas, torch_kernels
from lightning_fastpath.optim.group_guard import GroupGuard

_DTYPES = {
    "cuda": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "cpu": (torch.float32, torch.float64),  # the CPU's 16-bit SGD skips elements
}


class FusedOptimizer:
    def __init__(self, optimizer: Optimizer, own_kernel: bool, has_replicas: bool) -> None:
        # Whether our kernel can update and clip in a step rests on hooks and state that one rank may have alone.
        self.optimizer, self._own_kernel, self._has_replicas = optimizer, own_kernel and not has_replicas, has_replicas
        self.has_fused = self.has_adjusted = False
        self._is_off = self._is_first_update = False
        self._adjustment: Adjustment | None = None
        self._under_way: Adjustment | None = None
        self._clip: Tensor | None = None
        self.last_obstacle: Reason | None = None
        self.kernel_fault: Reason | None = None  # why torch's kernel stands in for ours
        if own_kernel and has_replicas:
            self.kernel_fault = Code.SAME_ON_ALL_RANKS("only torch's fused kernel serves every step on each of them")
        self._guards: dict[int, GroupGuard] = {}  # by group
        self._gradients = eligibility.OverlapCheck()
        self._handles = [
            optimizer.register_load_state_dict_post_hook(lambda _: self._guards.clear()),
            optimizer.register_state_dict_post_hook(_count_on_host, prepend=True),
        ]
        replace_gather(optimizer, self._gather_or_update)

    def can_adjust(self) -> bool:
        """Whether our kernel will update every weight that now has a gradient."""
        if not (self._own_kernel and self.has_fused):  # a step that the user has compiled is never fused
            return False
        with named_range("optimizer guards"):
            self._review()
            guards = [self._guards.get(id(group)) for group in self.optimizer.param_groups]
            devices = {each.kernel.device for each in guards if each and each.kernel}
            if len(devices) != 1 or not all(each and (each.kernel or each.is_idle) for each in guards):
                return False
            # Lightning adjusts a gradient once for each weight that holds it.
            return self._gradients.are_apart([one for each in guards if each for one in each.gradients()])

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
        restore_gather(self.optimizer)
        self._guards.clear()
        for handle in self._handles:
            handle.remove()
        for group in self.optimizer.param_groups:
            self._place_counters(group, fused=False)

    def _gather_or_update(self, group: dict[str, Any], *lists: Any) -> Any:
        """In place of torch's gathering, after which it finds nothing left to update."""
        if group is self.optimizer.param_groups[0]:
            self._start_update()
        if guard := self._guards.get(id(group)):
            if guard.is_idle:
                return False
            with named_range("optimizer"):
                if not (guard.update_with_ours(self._under_way, self._clip) or guard.update_with_torch()):
                    self._gather_and_update(group)
            self.has_fused = True
            return False
        if self._has_replicas and group["fused"] is None:
            group = replicas.update_those_that_suit(self.optimizer, group, _DTYPES, self._update_part)
            self._place_counters(group, fused=False)
        return gather(self.optimizer, group, *lists)

    def _start_update(self) -> None:
        """The closure has run by now, so the gradients are final."""
        adjustment, self._adjustment = self._adjustment, None
        if adjustment is None:
            with named_range("optimizer guards"):
                self._review()
        on_kernel = []
        for group in self.optimizer.param_groups:
            if (guard := self._guards.get(id(group))) and guard.kernel:
                guard.kernel.take(guard.gradients())
                on_kernel.append(guard.kernel)
        self._under_way = adjustment
        self._clip = clip_factor(on_kernel, adjustment) if adjustment else None
        self._is_first_update = not self.has_fused
        self.has_adjusted |= adjustment is not None

    def _gather_and_update(self, group: dict[str, Any]) -> None:
        with lasting(group["params"][0].device) if self._is_first_update else nullcontext():  # it makes the state
            torch_kernels.update(self.optimizer, group)

    def _update_part(self, part: dict[str, Any]) -> None:
        self._place_counters(part, fused=True)
        self._gather_and_update(part)
        self.has_fused = True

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
                if obstacle is None or not self._has_replicas:  # otherwise each weight is placed as it is updated
                    self._place_counters(group, fused=obstacle is None)
                if obstacle is None:
                    self._guards[id(group)] = GroupGuard(self.optimizer, group, self._own_kernel)
                    self.kernel_fault = self._guards[id(group)].kernel_fault or self.kernel_fault
                elif obstacle != self.last_obstacle:
                    self.last_obstacle = obstacle
                    logger.debug("%s: a group is not fused (%s)", type(self.optimizer).__name__, str(obstacle))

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
                state["step"] = step.to(parameter.device, torch.float32) if fused else _on_host(step)


def _count_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        if not group["fused"] and not group.get("capturable"):
            for index in group["params"]:
                if isinstance((state := saved["state"].get(index, {})).get("step"), Tensor):
                    saved["state"][index] = {**state, "step": _on_host(state["step"])}


def _on_host(step: Tensor) -> Tensor:
    return step.to("cpu", torch.promote_types(torch.float32, torch.get_default_dtype()))
