"""The callbacks factory that every Trainer calls. It imports nothing unless FastPath is in use."""

import sys
from typing import Any


def callbacks() -> list[Any]:
    if internals := sys.modules.get("lightning_fastpath.integrations.internals"):
        internals.adopt_trainer_under_construction()
    return []
