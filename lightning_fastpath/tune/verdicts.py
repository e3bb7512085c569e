"""The A/B test's verdicts of earlier runs, which lie beside Inductor's cache."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from torch.compiler import config

from lightning_fastpath._compat import inductor
from lightning_fastpath.core import storage
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.versions import source_digest

_KIND, _VERSION = "verdict", 1


@dataclass(frozen=True)
class SavedVerdict:
    """Its times are medians, less the wait for the loader."""

    ratios: tuple[float, ...]  # eager's time over ours, in each round
    dropped: dict[str, float]
    all_on_ms: float
    eager_ms: float

    def __post_init__(self) -> None:
        if not self.ratios or min(*self.ratios, *self.dropped.values(), self.all_on_ms, self.eager_ms) <= 0:
            raise ValueError("its times are not positive")


def load(setup: object) -> SavedVerdict | None:
    with swallowing((storage.FileError, OSError), "an earlier run's verdict cannot be read"):
        if not config.force_disable_caches and (path := _path(setup)).exists():
            return storage.load(path, _KIND, _VERSION, SavedVerdict)
    return None


def save(setup: object, verdict: SavedVerdict) -> None:
    with swallowing((storage.FileError, OSError), "the verdict cannot be saved"):
        if not config.force_disable_caches:
            storage.save(_path(setup), _KIND, _VERSION, asdict(verdict))


def folder() -> Path:
    return Path(inductor.cache_folder(), "fastpath")


def _path(setup: object) -> Path:
    return folder() / f"{hashlib.sha256(repr((setup, source_digest())).encode()).hexdigest()[:32]}.json"
