"""A parameter group that was found eligible for the fused kernels, and a quick way to tell that it still is."""

from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Optimizer

from lightning_fastpath import kernels
from lightning_fastpath._compat.optim import fused_adam
from lightning_fastpath._compat.tensors import foreach_add_
from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.kernels.optimizer import Adjustment, Group, fault_on
from lightning_fastpath.optim.eligibility import OverlapCheck
from lightning_fastpath.optim.side_effects import stores_nesterov

_gradient, _bytes = attrgetter("grad"), attrgetter("nbytes")


class GroupGuard:
    def __init__(self, optimizer: Optimizer, group: dict[str, Any], own_kernel: bool) -> None:
        self._optimizer, self._group = optimizer, group
        self._parameters, self._state, self._facts = self._survey()
        self._weights = OverlapCheck()
        self.is_idle = not self._parameters
        self.kernel: Group | None = None
        self.kernel_fault: Reason | None = None
        self._lists: list[list[Tensor]] | None = None  # the moments, and then Adam's steps
        self._written: list[Tensor] = []
        states = [optimizer.state.get(parameter, {}) for parameter in self._parameters]
        is_uniform = len({(parameter.device, parameter.dtype) for parameter in self._parameters}) == 1
        if not is_uniform or any(state.get(name) is None for state in states for name in self._names()):
            return
        lists = [[state[name] for state in states] for name in self._names()]
        first, is_sgd = self._parameters[0], isinstance(optimizer, SGD)
        self._written = [*self._parameters, *chain(*(lists if is_sgd else lists[:-1]))]
        suits_kernel = own_kernel and first.dtype == torch.float32 and kernels.on_gpu(first.device.type)
        self.kernel_fault = fault_on(first.device) if suits_kernel else None
        if suits_kernel and not self.kernel_fault:
            self.kernel = Group(self._parameters, lists if is_sgd else lists[:-1], [] if is_sgd else lists[-1])
        elif not is_sgd:
            self._lists = lists

    def holds(self) -> bool:
        parameters, state, facts = self._survey()
        return (
            facts == self._facts
            and len(state) == len(self._state)
            and all(map(is_, parameters + state, self._parameters + self._state))
            and self._weights.are_apart(parameters)  # they can be tied through `.data` at any time
        )

    def gradients(self) -> list[Tensor]:
        return list(map(_gradient, self._parameters))

    def update_with_ours(self, adjustment: Adjustment | None, clip: Tensor | None) -> bool:
        """Once the kernel has taken the gradients."""
        if self.kernel is None:
            return False
        store_nesterov = stores_nesterov(self._group, self.kernel.device)
        self.kernel.update(self._group, adjustment or Adjustment(), clip, store_nesterov)
        increment_version(self._written + self.gradients() if adjustment or store_nesterov else self._written)
        return True

    def update_with_torch(self) -> bool:
        """Do Adam's update from the lists kept here, which takes torch longer to gather than to launch."""
        group = self._group
        if self._lists is None:
            return False
        first, second, *largest, steps = self._lists
        foreach_add_(steps, 1)
        fused_adam(group["decoupled_weight_decay"])(
            self._parameters,
            self.gradients(),
            first,
            second,
            largest[0] if largest else [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")},
        )
        increment_version(self._written)
        return True

    def _names(self) -> list[str]:
        if isinstance(self._optimizer, SGD):
            return ["momentum_buffer"] if self._group["momentum"] else []
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self._group["amsgrad"] else []), "step"]

    def _survey(self) -> tuple[list[Tensor], list[Any], list[Any]]:
        """The parameters that have a gradient, all of the optimizer's state, and what else the verdict rests on."""
        group = self._group
        gradients = list(map(_gradient, group["params"]))
        present = list(map(is_not, gradients, repeat(None)))
        parameters = list(compress(group["params"], present))
        state = list(chain.from_iterable(map(dict.values, self._optimizer.state.values())))
        strides = map(Tensor.stride, chain(parameters, compress(gradients, present)))
        settings = map(type, (group["lr"], *group.get("betas", ())))
        return parameters, state, [*settings, self._names(), *strides, *map(_bytes, parameters)]
