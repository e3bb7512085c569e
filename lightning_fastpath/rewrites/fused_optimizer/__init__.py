"""Runs the user's own Adam, AdamW or SGD on torch's fused kernels.

The ``fused`` flag is set only for the length of one update. So schedulers, clipping, the gradient scaler
and checkpoints all see the optimizer as the user made it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_fastpath.rewrites.fused_optimizer.approval import Approval

_DTYPES = {
    "cuda": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "cpu": (torch.float32, torch.float64),  # the CPU's 16-bit SGD skips elements
}


def why_not_fusable(optimizer: Any) -> str | None:
    if type(optimizer) not in (Adam, AdamW, SGD):
        return f"only torch's own Adam, AdamW and SGD are fused, and this is {type(optimizer).__name__}"
    for group in optimizer.param_groups:
        if group["fused"] is not None:
            return "it is fused already" if group["fused"] else "it was made with fused=False"
        if group["differentiable"]:
            return "it is differentiable"
    return None


class FusedOptimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.fused_steps = 0
        self.last_obstacle: str | None = None
        self._approved: dict[int, Approval] = {}  # by group
        self._changed: list[tuple[dict[str, Any], bool | None]] = []
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(lambda *_: self._restore_flags()),
            optimizer.register_load_state_dict_post_hook(lambda _: self._approved.clear()),
            optimizer.register_state_dict_post_hook(self._as_if_unfused),
        ]

    def remove(self) -> None:
        self._restore_flags()
        self._approved.clear()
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

    def _set_flags(self) -> None:
        self._restore_flags()
        for group in self.optimizer.param_groups:
            if group["fused"] is not None:
                self._approved.pop(id(group), None)
                continue
            obstacle = None
            if id(group) not in self._approved or not self._approved[id(group)].holds():
                self._approved.pop(id(group), None)
                obstacle = self._obstacle(group)
                self._place_counters(group, fused=obstacle is None)
                if obstacle is None:
                    self._approved[id(group)] = Approval(self.optimizer, group)
            if obstacle is None:
                self._changed.append((group, group["foreach"]))
                group.update(fused=True, foreach=False)
            else:
                self.last_obstacle = obstacle
        self.fused_steps += bool(self._changed)
        if not isinstance(self.optimizer, SGD):
            vars(self.optimizer)["_init_group"] = self._gather_or_update

    def _restore_flags(self) -> None:
        vars(self.optimizer).pop("_init_group", None)
        while self._changed:
            group, foreach = self._changed.pop()
            group.update(fused=None, foreach=foreach)

    def _gather_or_update(self, group: dict[str, Any], *lists: Any) -> Any:
        """In place of Adam's own gathering, after which torch finds nothing left to update."""
        if (approval := self._approved.get(id(group))) and approval.update_adam():
            return False
        return type(self.optimizer)._init_group(self.optimizer, group, *lists)  # type: ignore[attr-defined]

    def _obstacle(self, group: dict[str, Any]) -> str | None:
        if isinstance(group["lr"], Tensor) or group["differentiable"]:
            return "its learning rate is a tensor, or it is differentiable"
        has_momentum = set()
        for parameter in group["params"]:
            if (grad := parameter.grad) is None:
                continue
            dtypes = _DTYPES["cuda"] if parameter.is_cuda else _DTYPES["cpu"] if parameter.is_cpu else ()
            if type(parameter) is not nn.Parameter or grad.is_sparse or parameter.dtype not in dtypes:
                return "its weights are sparse, or of a type for which this device has no fused kernel"
            state = self.optimizer.state.get(parameter, {})
            # The kernels walk all tensors as flat memory, and do not check that this is right.
            for tensor in (grad, *(value for key, value in state.items() if key != "step" and value is not None)):
                if not _same_memory_order(tensor, parameter):
                    return "a gradient or moment is laid out differently from its weight"
            has_momentum.add(state.get("momentum_buffer") is not None)
        return "a weight got its first gradient later than the others" if len(has_momentum) > 1 else None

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


def _same_memory_order(tensor: Any, parameter: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype != parameter.dtype:
        return False
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(parameter.dim(), torch.contiguous_format)
    return parameter.is_contiguous(memory_format=layout) and tensor.is_contiguous(memory_format=layout)
