"""Has a worker rebuild a damaged part of the cache, for a trainer that compiles by itself."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx

from lightning_fastpath._compat import aot_cache
from lightning_fastpath.backends.inductor import NowCached
from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.shapes import has_static_shape
from lightning_fastpath.workers.jobs import Job
from lightning_fastpath.workers.pool import Outcome, Workers


def repair(workers: Workers, module: fx.GraphModule, options: Mapping[str, Any], miss: aot_cache.Miss) -> bool:
    """Never takes the graph. One that is filed and yet was missed is damaged, unless it may be for other sizes."""
    is_static = all(isinstance(each, Tensor) and has_static_shape(each) for each in miss.inputs)
    with swallowing(Exception, "a damaged graph cannot be sent to a worker"):
        is_damaged = is_static and miss.key and aot_cache.is_filed(miss.key)
        if is_damaged and workers.submit(Job.of(miss, module, options)).result() is Outcome.CACHED:
            raise NowCached
    return False
