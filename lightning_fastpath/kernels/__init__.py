"""Triton kernels as registered ops. Triton itself is imported only when one is launched."""

import os
from importlib.util import find_spec

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def why_unavailable(device_type: str) -> str | None:
    """Why the kernels cannot run on such a device, or None if they can."""
    if device_type != "cuda" and not (device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "needs a CUDA device"
    return None if find_spec("triton") else "needs Triton, which is not installed"


def on_gpu(device_type: str) -> bool:
    """Whether the kernels can run there at full speed, as opposed to not at all or in Triton's interpreter."""
    return device_type == "cuda" and why_unavailable(device_type) is None
