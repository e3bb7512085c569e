"""What the benchmarks have in common: the clock, the record and its table."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("triton", "lightning", "diffusers", "transformers", "vit-pytorch", "lightning-thunder", "nemo-toolkit")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def environment() -> dict[str, Any]:
    found = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"}
    found |= {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version(), "python": sys.version.split()[0]}
    for package in _PACKAGES:
        found[package] = next((each.version for each in metadata.distributions(name=package)), None)
    return found


def save(record: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """A table whose first columns are labels, and whose others are figures."""
    head, *body = ("| " + " | ".join(cells) + " |" for cells in (header, *rows))
    return "\n".join([head, "|" + "---|" * labels + "--:|" * (len(header) - labels), *body])
