"""``Fabric(callbacks=[FastPath()])``."""

from typing import Any

from lightning_fastpath._compat.fabric import unwrapped
from lightning_fastpath.config import Options
from lightning_fastpath.core.precision import Precision
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.plain_loop import accelerated
from lightning_fastpath.plain_loop.run import Wishes

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy"}


def why_unsupported(fabric: Any) -> Reason | None:
    """By name, since there are two packages of Fabric."""
    names = {cls.__name__ for cls in type(fabric.strategy).__mro__}
    is_known = names & _STRATEGIES and "DeepSpeedStrategy" not in names
    return None if is_known else Code.FABRIC_STRATEGY(type(fabric.strategy).__name__)


def attach(fabric: Any, module: Any, options: Options, logs: bool) -> accelerated.Accelerated:
    """Fabric applies the precision itself. A module that has been given to ``accelerate`` keeps those options."""
    inner = unwrapped(module)
    wishes = Wishes(options, fabric.log_dict if logs and fabric.loggers else None, is_on_all_ranks=True)
    return accelerated.of(inner) or accelerated.take_over(inner, Precision(None, None), wishes)
