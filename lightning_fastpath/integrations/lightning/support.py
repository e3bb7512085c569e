"""Whether FastPath can work with this Trainer's Lightning, and with this torch."""

from typing import Any

import torch

from lightning_fastpath import loading
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.versions import mention_if_untried, too_old
from lightning_fastpath.integrations.lightning.internals import first_missing
from lightning_fastpath.integrations.lightning.namespaces import version_of


def why_unsupported(trainer: Any) -> Reason | None:
    version = version_of(trainer)
    if reason := loading.obstacle() or too_old("Lightning", version):
        return reason
    return Code.MISSING_FEATURE("Lightning", version, name) if (name := first_missing(trainer)) else None


def mention_untried(trainer: Any) -> None:
    if trainer.is_global_zero:
        mention_if_untried("torch", torch.__version__)
        mention_if_untried("Lightning", version_of(trainer))
