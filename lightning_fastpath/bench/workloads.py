"""Records that hold several workloads, whose variants are named ``WORKLOAD/VARIANT``."""

import re
from typing import Any

from lightning_fastpath.runs import Run

# The key in `settings` of figures that a Measurement has no field for. `--set` cannot make one with a hyphen.
PER_VARIANT = "per-variant"


def split_name(name: str) -> tuple[str, str]:
    """The workload, which may be empty, and the rest. The slash in ``plan=a/b.json`` divides nothing."""
    found = re.fullmatch(r"([\w.-]+)/(.+)", name)
    return (found[1], found[2]) if found else ("", name)


def shown_settings(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if key != PER_VARIANT}
