"""Runs the user's own Adam, AdamW or SGD on APEX's kernels. The state stays torch's, so checkpoints do too."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_fastpath._compat.optim import gather, replace_gather, restore_gather
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath._compat.tensors import foreach_add_
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.optim import replicas
from lightning_fastpath.optim.eligibility import obstacle
from lightning_fastpath.optim.side_effects import finish_update

_CHUNK = 1 << 16
_DTYPES = {"cuda": (torch.float32,)}  # for 16-bit weights APEX keeps wider moments than torch's checkpoints have


def why_not_on_apex(group: dict[str, Any]) -> Reason | None:
    options = [name for name in ("amsgrad", "maximize", "capturable", "fused") if group.get(name)]
    return Code.APEX_OPTION(options[0]) if options else None


class ApexOptimizer:
    def __init__(self, optimizer: Optimizer, has_replicas: bool) -> None:
        self.optimizer, self._has_replicas = optimizer, has_replicas
        self.has_fused = False
        self.last_obstacle: Reason | None = None
        replace_gather(optimizer, self._gather_or_update)

    def remove(self) -> None:
        restore_gather(self.optimizer)

    def _gather_or_update(self, group: dict[str, Any], *lists: list[Any]) -> Any:
        """In place of torch's gathering, after which it finds nothing left to update."""
        unsupported = why_not_on_apex(group)
        if (reason := unsupported or obstacle(self.optimizer, group, _DTYPES)) is None:
            self._update(group)
            return False
        self.last_obstacle = reason
        if self._has_replicas and not unsupported:
            group = replicas.update_those_that_suit(self.optimizer, group, _DTYPES, self._update)
        return gather(self.optimizer, group, *lists)

    def _update(self, group: dict[str, Any]) -> None:
        is_sgd = isinstance(self.optimizer, SGD)
        lists: list[list[Any]] = [[] for _ in range(3 if is_sgd else 6)]
        gather(self.optimizer, group, *lists)  # it also makes Adam's state
        if lists[0]:
            with named_range("optimizer"):
                (self._sgd if is_sgd else self._adam)(group, *lists)
                finish_update(group, *lists[:4])
            self.has_fused = True

    def _adam(
        self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], *state: list[Tensor]
    ) -> None:
        firsts, seconds, _, steps = state
        foreach_add_(steps, 1)
        # APEX takes one step count for a launch, where torch has one for each weight.
        for step, tensors in _launches([int(step) for step in steps], gradients, weights, firsts, seconds):
            decoupled, corrected = int(group["decoupled_weight_decay"]), 1
            numbers = (group["lr"], *group["betas"], group["eps"], step, decoupled, corrected, group["weight_decay"])
            _launch("multi_tensor_adam", tensors, *numbers)

    def _sgd(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], buffers: list[Any]) -> None:
        are_new = [buffer is None for buffer in buffers] or [False] * len(weights)
        for index, weight in enumerate(weights):
            if are_new[index]:
                buffers[index] = self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        # Without momentum the kernel only reads its third list.
        for is_new, tensors in _launches(are_new, gradients, weights, buffers or gradients):
            numbers = [group[name] for name in ("weight_decay", "momentum", "dampening", "lr", "nesterov")]
            decay_after_momentum, scale = False, 1.0
            _launch("multi_tensor_sgd", tensors, *numbers, is_new, decay_after_momentum, scale)


def _launches(keys: list[Any], *lists: list[Tensor]) -> list[tuple[Any, list[list[Tensor]]]]:
    """The lists, split so that the tensors of each launch share a key and a device."""
    rows = defaultdict(list)
    for key, row in zip(keys, zip(*lists, strict=True), strict=True):
        if row[0].numel():
            rows[key, row[0].device].append(row)
    return [(key, list(map(list, zip(*each, strict=True)))) for (key, _), each in rows.items()]


def _launch(kernel: str, tensors: list[list[Tensor]], *numbers: Any) -> None:
    import amp_C

    getattr(amp_C, kernel)(_CHUNK, tensors[0][0].new_zeros(1, dtype=torch.int32), tensors, *numbers)
