"""Has a worker rebuild a damaged part of the cache, for a trainer that compiles by itself."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from lightning_fastpath._compat import aot_cache
from lightning_fastpath.backends.inductor import NowCached
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.workers.jobs import Job
from lightning_fastpath.workers.pool import Outcome, Workers


def repair(workers: Workers, module: fx.GraphModule, options: Mapping[str, Any], miss: aot_cache.Miss) -> bool:
    """Never takes the graph."""
    with swallowing(Exception, "a damaged graph cannot be sent to a worker"):
        if miss.is_damaged and workers.submit(Job.of(miss, module, options)).result() is Outcome.CACHED:
            raise NowCached
    return False
