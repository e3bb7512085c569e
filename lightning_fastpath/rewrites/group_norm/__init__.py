"""GroupNorm and the SiLU after it, in one kernel.

The pair is found from the data flow: in the graph where a block is compiled, and from what happens to the
norm's result elsewhere. Autocast would store that result in fp32. It is stored in 16 bits only where every
reader is a convolution or linear layer that would cast it anyway. In compiled code, an InstanceNorm of a
channels-last map counts as a GroupNorm.
"""

from functools import partial
from typing import Any

from torch import nn

from lightning_fastpath import kernels
from lightning_fastpath._compat.apex import require_apex
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.kernels.ahead import compiling_ahead
from lightning_fastpath.rewrites.group_norm.deferred import DeferringGroupNorm
from lightning_fastpath.rewrites.group_norm.graph import fuse_group_norms
from lightning_fastpath.rewrites.group_norm.kernel_choice import APEX, TRITON
from lightning_fastpath.rewrites.group_norm.own_activation import ActivatingGroupNorm, has_own_activation
from lightning_fastpath.rewrites.protocol import Declined, Edit, Option, Rewrite, Site

_OPTION = Option("group_norm", ("auto", "triton", "apex", False))
_PASSES = {kernel: partial(fuse_group_norms, kernel) for kernel in (TRITON, APEX)}
_MIXINS = {
    (kernel, base): type(base.__name__, (base,), {"fastpath_kernel": kernel})
    for kernel in _PASSES
    for base in (DeferringGroupNorm, ActivatingGroupNorm)
}


class FusedGroupNorm(Rewrite):
    name = "group_norm"
    options = (_OPTION,)

    def alternatives(self, module: nn.Module, device_type: str) -> list[tuple[Option, str | bool]]:
        has_norm = any(cls.__name__ == "GroupNorm" for member in module.modules() for cls in type(member).__mro__)
        return [(_OPTION, "apex"), (_OPTION, False)] if has_norm and device_type == "cuda" else []

    def check(self, options: RegionOptions, device_type: str | None) -> None:
        if options[_OPTION] == "apex":
            require_apex("group_norm", device_type)
        if options[_OPTION] == "triton" and device_type and (reason := kernels.why_unavailable(device_type)):
            raise ConfigError(f'`group_norm="triton"` {reason}. Use `group_norm="auto"`.')

    def prepare(self, site: Site) -> Edit | Declined | None:
        if site.options[_OPTION] is False:
            return None
        norms: list[Any] = [each for each in site.modules if isinstance(each, nn.GroupNorm) or has_own_activation(each)]
        device_type = site.global_state.device_type
        if site.options[_OPTION] == "auto":
            reason = kernels.why_unavailable(device_type) if device_type == "cuda" else "needs a CUDA device"
            if reason:
                return Declined(f"the kernel {reason}") if norms else None
        if norms and all(norm.affine and norm.weight.dtype not in kernels.DTYPES for norm in norms):
            return Declined("the kernel computes in fp32, and these weights are wider")
        kernel = APEX if site.options[_OPTION] == "apex" else TRITON
        mixins, refused = [], set()
        for norm in norms:
            if not kernel.takes(norm.num_groups, norm.num_channels, norm.affine):
                refused.add(
                    f"{norm.num_channels} channels in {norm.num_groups} groups" if norm.affine else "no weights"
                )
            elif has_own_activation(norm):
                mixins.append((norm, _MIXINS[kernel, ActivatingGroupNorm]))
            # A subclass with its own `forward` keeps it. In compiled code its call of torch's norm is still found.
            elif type(norm).forward is nn.GroupNorm.forward:
                mixins.append((norm, _MIXINS[kernel, DeferringGroupNorm]))
        declined = {"group_norm for some layers": f"APEX has no kernel for {', '.join(sorted(refused))}"}
        dry_run = compiling_ahead if kernel is TRITON and len(norms) > 1 and kernels.on_gpu(device_type) else None
        return Edit(mixins=mixins, graph_pass=_PASSES[kernel], dry_run=dry_run, declined=declined if refused else {})
