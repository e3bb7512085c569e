"""What the user is told when FastPath can do nothing at all."""

import warnings

from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.errors import FallbackError, FastPathWarning


def refuse(obstacle: Reason, is_strict: bool) -> None:
    message = f"FastPath leaves the model and optimizer untouched: {obstacle}"
    if is_strict:
        raise FallbackError(f"{message}. Set `strict=False` to train all the same.")
    warnings.warn(message, FastPathWarning, stacklevel=1)
