"""A parameter group that was found fit for the fused kernels, and a quick way to tell that it still is."""

from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

_gradient = attrgetter("grad")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")


class Approval:
    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        self._optimizer, self._group = optimizer, group
        self._parameters, self._state, self._strides = self._survey()
        self._moments: list[list[Tensor]] | None = None
        states = [optimizer.state.get(parameter) for parameter in self._parameters]
        is_uniform = len({(parameter.device, parameter.dtype) for parameter in self._parameters}) == 1
        if not isinstance(optimizer, SGD) and is_uniform and all(states):
            self._moments = [[state[name] for state in states if state and name in state] for name in _MOMENTS]

    def holds(self) -> bool:
        parameters, state, strides = self._survey()
        return (
            strides == self._strides
            and len(state) == len(self._state)
            and all(map(is_, parameters + state, self._parameters + self._state))
        )

    def update_adam(self) -> bool:
        """Do the group's update from the lists kept here, which takes torch longer to gather than to launch."""
        group = self._group
        if self._moments is None or any(isinstance(beta, Tensor) for beta in group["betas"]):
            return False
        first, second, largest, steps = self._moments
        torch._foreach_add_(steps, 1)
        (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
            self._parameters,
            list(map(_gradient, self._parameters)),
            first,
            second,
            largest if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")},
        )
        return True

    def _survey(self) -> tuple[list[Tensor], list[Any], list[Any]]:
        """The parameters that have a gradient, all of the optimizer's state, and what else the verdict rests on."""
        gradients = list(map(_gradient, self._group["params"]))
        present = list(map(is_not, gradients, repeat(None)))
        parameters = list(compress(self._group["params"], present))
        state = list(chain.from_iterable(map(dict.values, self._optimizer.state.values())))
        strides = map(Tensor.stride, chain(parameters, compress(gradients, present)))
        return parameters, state, [type(self._group["lr"]), *strides]
