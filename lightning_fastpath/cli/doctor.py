"""What this machine can use, and how to get the rest."""

import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from lightning_fastpath._compat.apex import require_apex
from lightning_fastpath.bench.pages.document import Section, Table
from lightning_fastpath.core import versions
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.errors import ConfigError, summarize
from lightning_fastpath.metrics.environment import environment, installed_version


def examine() -> list[Section]:
    rows, advice = [], []
    for name, purpose, check in _CHECKS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                rows.append((name, "yes", purpose, check()))
        except ConfigError as error:
            rows.append((name, "no", purpose, ""))
            advice.append(f"{name}: {error}")
        except Exception as error:  # a broken installation may raise anything, and this is where one looks for it
            log_swallowed(f"{name} is broken", error)
            rows.append((name, "broken", purpose, ""))
            advice.append(f"{name}: {summarize(error).rstrip('.')}. Reinstall it for torch {torch.__version__}.")
    found = environment(torch.device("cuda" if rows[0][1] == "yes" else "cpu"))
    machine = [(key, str(value)) for key, value in found.items() if value is not None]
    return [
        Section("This machine", (Table((), machine),)),
        Section("What it can use", (Table(("part", "usable", "needed for", "found"), rows),)),
        Section("How to get the rest", tuple(advice) or ("Nothing is missing.",)),
    ]


def _cuda() -> str:
    if torch.version.cuda is None:
        raise ConfigError("This build of torch has none. Install one that has: https://pytorch.org/get-started/")
    if not torch.cuda.is_available():
        raise ConfigError(
            f"No device is visible. It takes an NVIDIA GPU and a driver for CUDA {torch.version.cuda}. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    torch.ones(1, device="cuda").add(1).item()  # a card may be too old or too new for this build
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"


def _triton() -> str:
    if not installed_version("triton", "pytorch-triton"):
        raise ConfigError("It comes with torch's CUDA builds for Linux. Reinstall torch, so that the versions match.")
    version = import_module("triton").__version__
    if not torch.cuda.is_available():
        raise ConfigError(f"Version {version} is installed, and needs a CUDA device.")
    if torch.cuda.get_device_capability() < (7, 0):
        raise ConfigError('It needs compute capability 7.0. On this card, use `backend="eager"`.')
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError("It builds its launchers with a C compiler. Install gcc, or set CC.")
    _require_python_headers()
    return str(version)


def _compiler() -> str:
    name = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    if not (path := shutil.which(name)):
        raise ConfigError(f"{name} was not found. Install one (`apt install g++`), or point CXX at one.")
    _require_python_headers()
    return path


def _require_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise ConfigError("Python.h is missing. Install Python's headers (`apt install python3-dev`).")


def _apex(option: str) -> str:
    require_apex(option, "cuda" if torch.cuda.is_available() else "cpu")
    return installed_version("apex") or "built"


def _thunder() -> str:
    from lightning_fastpath.backends.thunder.importing import import_thunder

    import_thunder()
    return installed_version("lightning-thunder") or "installed"


def _nvfuser() -> str:
    for name in ("nvfuser_direct", "nvfuser"):
        with suppress(ModuleNotFoundError):
            return str(getattr(import_module(name), "__version__", "installed"))
    raise ConfigError("Install the build for your torch and CUDA, as https://github.com/NVIDIA/Fuser describes.")


def _nemo() -> str:
    if not (version := installed_version("nemo_toolkit")):  # importing it takes many seconds
        raise ConfigError('Run `pip install "nemo_toolkit[core]"`. It may need an older Lightning.')
    return version


def _torch() -> str:
    from lightning_fastpath.loading import obstacle

    if reason := obstacle():
        raise ConfigError(f"FastPath leaves training to eager, because {reason}.")
    return versions.untried("torch", torch.__version__) or str(torch.__version__)


def _lightning() -> str:
    if not (version := installed_version("lightning", "pytorch-lightning")):
        raise ConfigError("Run `pip install lightning`.")
    if reason := versions.too_old("Lightning", version):
        raise ConfigError(f"FastPath leaves training to eager, because {reason}.")
    return versions.untried("Lightning", version) or version


def _cache() -> str:
    from lightning_fastpath._compat.inductor import cache_folder

    try:
        folder = cache_folder()
    except OSError as error:
        raise ConfigError(f"Its folder cannot be made ({error}). Set TORCHINDUCTOR_CACHE_DIR to another.") from None
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"{folder} is read-only. Set TORCHINDUCTOR_CACHE_DIR to another folder.")
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a compiler may be at work there
                size += os.lstat(os.path.join(parent, name)).st_size
    return f"{size / 2**20:,.0f} MiB in {folder} (TORCHINDUCTOR_CACHE_DIR moves it)"


_CHECKS: tuple[tuple[str, str, Callable[[], str]], ...] = (
    ("CUDA", "graphs and GPU kernels", _cuda),
    ("Triton", "our kernels, Inductor on a GPU", _triton),
    ("C++ compiler", "Inductor on a CPU", _compiler),
    ("APEX GroupNorm", 'group_norm="apex"', partial(_apex, "group_norm")),
    ("APEX optimizers", 'optimizer="apex"', partial(_apex, "optimizer")),
    ("Thunder", 'backend="thunder"', _thunder),
    ("nvFuser", "Thunder's own fusions", _nvfuser),
    ("NeMo", "++model.fastpath=true", _nemo),
    ("torch", "everything", _torch),
    ("Lightning", "FastPath()", _lightning),
    ("compile cache", "a short warm-up", _cache),
)
