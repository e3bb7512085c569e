"""The releases of torch and Lightning that have been tried, what happens on the others, and which code this is."""

import hashlib
import re
import warnings
from functools import cache
from pathlib import Path

import torch

from lightning_fastpath import __version__
from lightning_fastpath._compat.features import first_missing
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.errors import FastPathWarning

_TRIED = {"torch": ("2.11", "2.16"), "Lightning": ("2.4", "2.6")}


def too_old(package: str, version: str) -> Reason | None:
    oldest = _TRIED[package][0]
    return Code.TOO_OLD(package, version, oldest) if _release(version) < _release(oldest) else None


def torch_obstacle() -> Reason | None:
    version = str(torch.__version__)
    if reason := too_old("torch", version):
        return reason
    return Code.MISSING_FEATURE("torch", version, name) if (name := first_missing()) else None


def untried(package: str, version: str) -> str | None:
    """A sentence, if the version is newer than all that have been tried."""
    oldest, newest = _TRIED[package]
    is_newer = _release(version) > _release(newest)
    return f"FastPath has been tried with {package} {oldest} to {newest}, and this is {version}" if is_newer else None


@cache  # so once for each process
def mention_if_untried(package: str, version: str) -> None:
    if sentence := untried(package, version):
        message = f"{sentence}. It goes on, and whatever fails its checks runs in eager."
        warnings.warn(message, FastPathWarning, stacklevel=1)


@cache
def source_digest(subpackage: str = "") -> str:
    """For the keys of caches. An install from a clone changes without a new version number."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parents[1].joinpath(subpackage).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _release(version: str) -> tuple[int, ...]:
    """A nightly or a vendor's build counts as the release that it is named after."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
