"""Hands Lightning's unscaling and clipping to the optimizer's kernel, where no hook can tell the difference."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_fastpath._compat.optim import found_inf_by_device, loss_scale, step_hook_count
from lightning_fastpath.core.patching import Interceptor
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.kernels.optimizer import Adjustment
from lightning_fastpath.optim.fused import FusedOptimizer

_KNOWN_CODE = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_fastpath", "torch", "builtins")


class FusedClipping:
    def __init__(self, trainer: Any, fused_for: Callable[[Any], FusedOptimizer | None]) -> None:
        self._fused_for = fused_for
        self.interceptors: list[Interceptor] = []
        plugin, module = trainer.precision_plugin, trainer.lightning_module
        self._scaler: Any = getattr(plugin, "scaler", None)
        self._owners = [module, *trainer.callbacks]
        self._scaled = self._unscale_is_due = False
        is_stock_scaler = self._scaler is None or type(self._scaler) in (
            torch.amp.GradScaler,
            torch.cuda.amp.GradScaler,
        )
        if not internals.has_stock_precision(trainer) or not is_stock_scaler or not module.automatic_optimization:
            return
        self._clip = internals.clipping_interceptor(plugin, self._instead_of_clipping)
        self.interceptors.append(self._clip)
        if self._scaler is not None:
            self._unscale = Interceptor(self._scaler, "unscale_", self._instead_of_unscaling)
            self._step = Interceptor(self._scaler, "step", self._instead_of_stepping)
            self.interceptors += [self._unscale, self._step]

    def _instead_of_unscaling(self, optimizer: Any) -> None:
        self._scaled = self._scaler.is_enabled()
        self._unscale_is_due = self._scaled and not self._is_overridden("on_before_optimizer_step")
        if not self._unscale_is_due:
            self._unscale.__wrapped__(optimizer)

    def _instead_of_clipping(self, model: Any, optimizer: Any, limit: Any, gradient_clip_algorithm: Any) -> None:
        scaled, unscale_is_due = self._scaled, self._unscale_is_due
        self._scaled = self._unscale_is_due = False
        clips, fused = limit is not None and limit > 0, self._fused_for(optimizer)
        is_wanted = clips if self._scaler is None else scaled  # otherwise Lightning makes no step
        if not (is_wanted and fused and self._is_unobserved(optimizer) and fused.can_adjust()):
            if unscale_is_due:
                self._unscale.__wrapped__(optimizer)
            self._clip.__wrapped__(model, optimizer, limit, gradient_clip_algorithm=gradient_clip_algorithm)
            return
        scale = loss_scale(self._scaler) if unscale_is_due else None
        found_inf = None
        if scaled:
            verdicts = found_inf_by_device(self._scaler, optimizer)
            if scale is not None:
                verdicts[scale.device] = torch.zeros_like(scale)
            (found_inf,) = verdicts.values()
        by_value = gradient_clip_algorithm == "value"
        limits = (limit if clips and not by_value else None, limit if clips and by_value else None)
        fused.adjust_next_update(Adjustment(scale, found_inf, *limits))

    def _instead_of_stepping(self, optimizer: Any, **kwargs: Any) -> Any:
        """The kernel skips a bad step by itself, so the host need not wait to learn of one."""
        fused = self._fused_for(optimizer)
        return optimizer.step(**kwargs) if fused and fused.will_adjust else self._step.__wrapped__(optimizer, **kwargs)

    def _is_unobserved(self, optimizer: Any) -> bool:
        """Whether nothing of the user's runs between here and the update, or counts on a skipped one."""
        clips_itself = self._is_overridden("configure_gradient_clipping", "clip_gradients")
        return not clips_itself and not step_hook_count(optimizer) and _is_known(optimizer.step)

    def _is_overridden(self, *hooks: str) -> bool:
        methods = (getattr(owner, hook, None) for owner in self._owners for hook in hooks)
        return any(method is not None and not _is_known(method) for method in methods)


def _is_known(method: Any) -> bool:
    """Lightning's pruning and its monitors do not look at gradients. A wrapper takes the module of what it wraps."""
    module = getattr(method, "__module__", None)
    home = getattr(method, "__globals__", {}).get("__name__", module)
    return all(str(name).partition(".")[0] in _KNOWN_CODE for name in (module, home))
