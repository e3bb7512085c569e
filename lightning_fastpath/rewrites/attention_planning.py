"""Where lengths vary, attention prefers kernels that need no plan. cuDNN takes a long time to make one for each."""

from contextlib import AbstractContextManager

from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_fastpath.rewrites.protocol import Declined, Edit, Rewrite, Site

_PREFERENCE = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


class UnplannedAttention(Rewrite):
    name = "unplanned_attention"

    def prepare(self, site: Site) -> Edit | Declined | None:
        if not site.planned_attention:
            return None
        if site.draws_in_attention:
            return Declined("its attention has dropout, and another kernel would draw other masks than eager's")
        return Edit(counts={self.name: site.planned_attention}, around=_cudnn_last)


def _cudnn_last() -> AbstractContextManager[None]:
    return sdpa_kernel([backend for backend, is_enabled in _PREFERENCE.items() if is_enabled()], set_priority=True)
