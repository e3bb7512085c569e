"""What earlier runs have found out, in small files beside Inductor's cache. One that cannot be read is left aside."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from torch.compiler import config

from lightning_fastpath._compat import inductor
from lightning_fastpath.core import storage
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.versions import source_digest

Finding = TypeVar("Finding")  # a dataclass

_KIND, _VERSION = "finding", 1


def load(kind: type[Finding], setup: object) -> Finding | None:
    """``setup`` is what the finding is about. Its ``repr`` has to be the same in another process."""
    with swallowing((storage.FileError, OSError), "an earlier run's finding cannot be read"):
        if not config.force_disable_caches and (path := _path(kind, setup)).exists():
            return storage.load(path, _KIND, _VERSION, kind)
    return None


def save(finding: Any, setup: object) -> None:
    with swallowing((storage.FileError, OSError), "a finding cannot be saved"):
        if not config.force_disable_caches:
            storage.save(_path(type(finding), setup), _KIND, _VERSION, asdict(finding))


def folder() -> Path:
    return Path(inductor.cache_folder(), "fastpath")


def _path(kind: type, setup: object) -> Path:
    key = repr((kind.__name__, setup, source_digest()))
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
