"""Whether something around a call needs to see eager's own operations."""

import torch

from lightning_fastpath._compat.autograd import has_saved_tensor_hooks, in_function_transform
from lightning_fastpath._compat.cuda import is_on_side_stream
from lightning_fastpath._compat.dispatch import has_dispatch_mode, has_function_mode
from lightning_fastpath._compat.modules import has_global_hooks
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.runtime.ddp import why_eager_under_ddp


def why_eager_here(device: torch.device) -> Reason | None:
    if device.type not in ("cpu", "cuda"):
        return Code.UNSUPPORTED_DEVICE(device.type)
    if has_saved_tensor_hooks():
        return Code.IN_SAVED_TENSOR_HOOKS()
    if in_function_transform():
        return Code.IN_FUNCTION_TRANSFORM()
    if has_dispatch_mode() or has_function_mode() or torch.jit.is_tracing() or torch.is_anomaly_enabled():
        return Code.IN_TRACER()
    if torch.is_inference_mode_enabled():
        return Code.IN_INFERENCE_MODE()
    if has_global_hooks():
        return Code.GLOBAL_HOOKS()
    if device.type == "cuda" and is_on_side_stream(device):
        return Code.ON_SIDE_STREAM()
    return why_eager_under_ddp()
