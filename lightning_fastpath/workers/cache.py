"""Inductor's cache on disk, as the workers of all ranks share it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock

from lightning_fastpath._compat import inductor


def lock_for(name: str) -> BaseFileLock:
    """The system releases it when its process ends."""
    return FileLock(Path(inductor.cache_folder(), "locks", f"fastpath-{name}.lock"))


def shared_triton_folder() -> str:
    """Inductor would keep one for each device. A cached graph carries its kernels, so a trainer need not read it."""
    return str(Path(inductor.cache_folder(), "triton", "fastpath"))


@contextmanager
def rebuilding(device_index: int) -> Iterator[None]:
    """Compile as if from an empty cache. What that has made then takes the place of its namesakes.

    Inductor never writes over a file that it finds, and its errors do not always name a damaged one.
    """
    shared, kernels = Path(inductor.cache_folder()), inductor.triton_folders(device_index)
    with tempfile.TemporaryDirectory(prefix="fastpath-", dir=shared, ignore_cleanup_errors=True) as folder:
        with inductor.caching_in(folder):
            yield
        made = [path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()]
        for entry in {path.parent for path in made if len(path.parts) > 2}:  # a folder for each key
            # Triton's entries hold their own path, so they are not moved. Loading the graph writes them anew.
            for old in [Path(each, entry.name) for each in kernels] if entry.parts[0] == "triton" else [shared / entry]:
                shutil.rmtree(old, ignore_errors=True)
        for path in (each for each in made if each.parts[0] not in ("triton", "locks")):
            (shared / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(folder / path, shared / path)
