"""Makes the entry point visible where the package is not installed, as in a checkout on ``sys.path``."""

import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

_GROUPS = ("lightning.pytorch.callbacks_factory", "pytorch_lightning.callbacks_factory")
_FACTORY = "lightning_fastpath.integrations.entry_point:callbacks"
_NAME = "lightning-fastpath-entry-points"
_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 0\n",
    "entry_points.txt": "".join(f"[{group}]\nfastpath = {_FACTORY}\n" for group in _GROUPS),
}


class _EntryPoints(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def find_spec(self, *args: Any, **kwargs: Any) -> None:
        return None

    def invalidate_caches(self) -> None:
        pass

    def find_distributions(self, context: Any = None) -> Iterable[metadata.Distribution]:
        # Libraries list all distributions, and then look each one up by its name.
        return [_EntryPoints()] if context is None or context.name in (None, _NAME) else []


def ensure_entry_point() -> None:
    if not all(any(entry.value == _FACTORY for entry in metadata.entry_points(group=group)) for group in _GROUPS):
        sys.meta_path.append(_Finder())  # type: ignore[arg-type]
