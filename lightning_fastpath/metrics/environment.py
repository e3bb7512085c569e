"""The versions and the hardware that a measurement depends on."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from lightning_fastpath import __version__
from lightning_fastpath.core.ranks import world_size


def environment(device: torch.device) -> dict[str, str | int | None]:
    """On a CPU the CUDA entries are None, since they have no bearing on it."""
    on_gpu = device.type == "cuda"
    name = _processor() if device.type == "cpu" else device.type
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else name,
        "cpu": _processor(),
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "driver": _driver() if on_gpu else None,
        "triton": installed_version("triton", "pytorch-triton"),
        "lightning": installed_version("lightning", "pytorch-lightning"),
        "fastpath": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }


@cache
def installed_version(*distributions: str) -> str | None:
    """Of the first that is installed. Nothing is imported."""
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def usable_cores() -> int:
    """The logical cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := re.match(r"(\d+) (\d+)", _text("/sys/fs/cgroup/cpu.max")):
        cores = min(cores, -(-int(quota[1]) // int(quota[2])))
    return cores


def local_world_size() -> int:
    """The ranks on this node, as torchrun tells. Otherwise all are taken to be here, as far as there are GPUs."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(told) if told.isdigit() else min(world_size(), torch.cuda.device_count() or world_size())


def free_host_bytes() -> int:
    """Within its container's limit. 0 where the system does not tell."""
    found = re.search(r"^MemAvailable:\s*(\d+) kB", _text("/proc/meminfo"), re.MULTILINE)
    free, limit = int(found[1]) << 10 if found else 0, _text("/sys/fs/cgroup/memory.max").strip()
    used = re.search(r"^anon (\d+)", _text("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(used[1])) if limit.isdigit() and used else free


@cache
def _processor() -> str:
    found = re.search(r"^model name\s*: (.+)$", _text("/proc/cpuinfo"), re.MULTILINE)
    return found[1].strip() if found else platform.processor() or platform.machine()


@cache
def _driver() -> str | None:
    if found := re.search(r"NVRM version:.*?\s(\d+\.\d+(?:\.\d+)?)\s", _text("/proc/driver/nvidia/version")):
        return found[1]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout.split()[0]
    return None


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
