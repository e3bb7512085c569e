"""GroupNorm and the SiLU after it, in one kernel.

The pair is found from the data flow: in the graph where a block is compiled, and from what happens to the
norm's result elsewhere. Autocast would store that result in fp32. It is stored in 16 bits only where every
reader is a convolution or linear layer that would cast it anyway.
"""

from torch import nn

from lightning_fastpath import kernels
from lightning_fastpath.config import RegionOptions
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.rewrites.group_norm.deferred import DeferringGroupNorm
from lightning_fastpath.rewrites.group_norm.graph import fuse_group_norms
from lightning_fastpath.rewrites.protocol import Declined, Edit, Rewrite, Site


class FusedGroupNorm(Rewrite):
    name = "group_norm"

    def check(self, options: RegionOptions, device_type: str) -> None:
        if options.group_norm == "triton" and (reason := kernels.why_unavailable(device_type)):
            raise ConfigError(f'`group_norm="triton"` {reason}. Use `group_norm="auto"`.')

    def prepare(self, site: Site) -> Edit | Declined | None:
        if site.options.group_norm is False:
            return None
        norms = [module for module in site.modules if isinstance(module, nn.GroupNorm)]
        device_type = site.ambient.device_type
        if site.options.group_norm == "auto":
            reason = kernels.why_unavailable(device_type) if device_type == "cuda" else "needs a CUDA device"
            if reason:
                return Declined(f"the kernel {reason}") if norms else None
        if norms and all(norm.affine and norm.weight.dtype not in kernels.DTYPES for norm in norms):
            return Declined("the kernel computes in fp32, and these weights are wider")
        # A subclass with its own `forward` keeps it. In compiled code its call of torch's norm is still found.
        plain = [norm for norm in norms if type(norm).forward is nn.GroupNorm.forward]
        return Edit(mixins=[(norm, DeferringGroupNorm) for norm in plain], graph_pass=fuse_group_norms)
