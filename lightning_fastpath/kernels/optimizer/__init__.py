"""Adam and SGD on fp32 weights, in one pass that also unscales and clips the gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.kernels.ahead import compile_in_background, launcher, wait_for_background

BLOCK = 2048
_WARPS = 8


@dataclass(frozen=True)
class Adjustment:
    """What is still to be done to the gradients, in place and in this order. The host waits for none of it."""

    scale: Tensor | None = None  # divide by it
    found_inf: Tensor | None = None  # nonzero skips the step. With a scale, an inf or NaN sets it
    max_norm: float | None = None
    max_value: float | None = None  # in place of max_norm

    @property
    def needs_a_read(self) -> bool:
        return self.scale is not None or self.max_norm is not None


class Group:
    """Weights with their state, each tensor dense and in the memory order of its weight."""

    def __init__(self, weights: Sequence[Tensor], moments: Sequence[Sequence[Tensor]], steps: Sequence[Tensor]) -> None:
        """Adam has two or three lists of ``moments``, and ``steps``. SGD has at most one list, and no steps."""
        self.weights, self.device = weights, weights[0].device
        self._state, self._moments, self._is_adam = [*chain(*moments), *steps], len(moments), bool(steps)
        sizes = [weight.numel() for weight in weights]
        programs = [math.ceil(size / BLOCK) for size in sizes]
        self._extents = [*sizes, *accumulate(programs[:-1], initial=0)]
        self._owners = self._upload(torch.repeat_interleave(torch.tensor(programs, device="cpu")).int())
        self._corrections = torch.empty(2, len(weights), dtype=torch.float32, device=self.device)
        self._addresses: list[int] = []
        self._aligned = False
        self._table = self._owners

    @property
    def programs(self) -> int:
        return len(self._owners)

    def take(self, gradients: Sequence[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, chain(gradients, self.weights, self._state)))
        if addresses != self._addresses:
            self._addresses = addresses
            self._aligned = not any(address % 16 for address in addresses[: (2 + self._moments) * len(gradients)])
            self._table = self._upload(torch.tensor(self._extents + addresses, dtype=torch.int64, device="cpu"))

    def measure(self, scale: Tensor | None, partials: Tensor) -> None:
        from lightning_fastpath.kernels.optimizer import kernel

        kernel.gradient_squares[(self.programs,)](
            self._table, self._owners, len(self.weights), scale, partials, self._aligned, BLOCK, enable_fp_fusion=True
        )

    def update(
        self, options: Mapping[str, Any], adjustment: Adjustment, clip: Tensor | None, store_nesterov: bool = False
    ) -> None:
        """``options`` are those of a torch parameter group. ``store_nesterov`` leaves SGD's step in the gradients."""
        with torch.cuda.device_of(self._table):
            self._update(options, adjustment, clip, store_nesterov)

    def _update(
        self, options: Mapping[str, Any], adjustment: Adjustment, clip: Tensor | None, store_nesterov: bool = False
    ) -> None:
        from lightning_fastpath.kernels.optimizer import kernel

        count, rate, decay = len(self.weights), float(options["lr"]), float(options["weight_decay"])
        limit = None if adjustment.max_value is None else float(adjustment.max_value)
        common = (self._table, self._owners, count, adjustment.scale, clip, limit, adjustment.found_inf)
        flags = (bool(options["maximize"]), self._aligned, BLOCK)
        if not self._is_adam:
            momentum = (
                float(options["momentum"]),
                1.0 - options["dampening"],
                bool(options["nesterov"]),
                store_nesterov,
            )
            kernel.sgd[(self.programs,)](
                *common, rate, decay, *momentum, self._moments, *flags, num_warps=_WARPS, enable_fp_fusion=True
            )
            return
        beta1, beta2 = map(float, options["betas"])
        logarithms = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
        launcher(kernel.count_steps, math.ceil(count / 128))(
            self._table, count, adjustment.found_inf, self._corrections, *logarithms, self._moments, 128
        )
        shrink, decay = (1 - rate * decay, 0.0) if options["decoupled_weight_decay"] else (1.0, decay)
        numbers = (rate, shrink, decay, 1 - beta1, beta2, 1 - beta2, float(options["eps"]))
        launcher(kernel.adam, self.programs)(
            *common, self._corrections, *numbers, self._moments, *flags, num_warps=_WARPS
        )

    def _upload(self, values: Tensor) -> Tensor:
        return values.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else values


def clip_factor(groups: Sequence[Group], adjustment: Adjustment) -> Tensor | None:
    """The one extra read of the gradients. It also sets ``found_inf``."""
    from lightning_fastpath.kernels.optimizer import kernel

    if not adjustment.needs_a_read:
        return None
    counts = [group.programs for group in groups]
    partials = torch.empty(sum(counts) + 1, dtype=torch.float32, device=groups[0].device)
    found_inf = None if adjustment.scale is None else adjustment.found_inf
    max_norm = None if adjustment.max_norm is None else float(adjustment.max_norm)
    with torch.cuda.device_of(partials):
        for group, own in zip(groups, partials[:-1].split(counts), strict=True):
            group.measure(adjustment.scale, own)
        kernel.clip_factor[(1,)](partials, sum(counts), max_norm, found_inf, 8192, num_warps=16, enable_fp_fusion=True)
    return None if max_norm is None else partials[-1:]


@cache
def compile_ahead(device: torch.device) -> None:
    """During the first step. To compile, Triton needs no more of a tensor than its dtype and its alignment."""
    compile_in_background(lambda: _trial_update(torch.device("cpu"), compiled_for=device))


@cache
def fault_on(device: torch.device) -> Reason | None:
    """Why the kernel does not work there, as where Triton finds no C compiler. A real update cannot be taken back."""
    wait_for_background()
    try:
        return None if (_trial_update(device, device) - 0.5).abs().max() < 1e-6 else Code.WRONG_UPDATE()
    except Exception as error:
        return Code.ERROR.caught(error)


def _trial_update(device: torch.device, compiled_for: torch.device) -> Tensor:
    """A weight of ones, which it should halve."""
    weight, gradient, first, second = (torch.full((8,), 1.0, dtype=torch.float32, device=device) for _ in range(4))
    options = {"lr": 0.5, "weight_decay": 0, "betas": (0, 0), "eps": 0, "maximize": False, "decoupled_weight_decay": 1}
    group = Group([weight], [[first], [second]], [weight.new_zeros(())])
    group.take([gradient])
    with torch.cuda.device(compiled_for if compiled_for.type == "cuda" else -1):
        group._update(options, Adjustment(), None)
    return weight
