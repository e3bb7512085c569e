"""What the benchmarks have in common: the clock, the record and its table."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_fastpath.core.storage import write_atomically
from lightning_fastpath.metrics import environment as machine
from lightning_fastpath.metrics.timing import synchronized_time

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LIBRARIES = (
    "diffusers", "transformers", "peft", "timm", "torchvision", "torch-geometric", "vit-pytorch", "lightning-thunder",
    "nemo-toolkit",
)  # fmt: skip

now = partial(synchronized_time, DEVICE)


def library_versions() -> dict[str, str | None]:
    return {name: machine.installed_version(name) for name in _LIBRARIES}


def environment() -> dict[str, Any]:
    return machine.environment(DEVICE) | library_versions()


def save(record: dict[str, Any], path: Path) -> None:
    write_atomically(path, json.dumps(record, indent=1) + "\n")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """A table whose first columns are labels, and whose others are figures."""
    head, *body = ("| " + " | ".join(cells) + " |" for cells in (header, *rows))
    return "\n".join([head, "|" + "---|" * labels + "--:|" * (len(header) - labels), *body])
