"""FastPath as a strategy."""

from typing import Any

from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.namespaces import register_as_strategy
from lightning_fastpath.integrations.plugin import FastPath
from lightning_fastpath.report import Report


class FastPathStrategy(internals.StrategyStandIn):
    """What ``strategy="auto"`` would choose, one device or DDP, with FastPath. It takes FastPath's arguments."""

    fastpath: FastPath

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(FastPath(*args, **kwargs))

    def report(self) -> Report:
        return self.fastpath.report()


register_as_strategy(FastPathStrategy)
