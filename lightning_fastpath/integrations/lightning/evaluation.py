"""Drives a session from a Trainer, for a ``validate``, ``test`` or ``predict`` of its own."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_fastpath.config import Options
from lightning_fastpath.core import members
from lightning_fastpath.core.patching import inside, swapped
from lightning_fastpath.integrations.lightning.logged_values import LoggedValues
from lightning_fastpath.integrations.lightning.progress import batches_in
from lightning_fastpath.records import RegionRecord
from lightning_fastpath.session import Loop, Phase, Session

_STEPS = {Phase.VALIDATE: "validation_step", Phase.TEST: "test_step", Phase.PREDICT: "predict_step"}


class EvaluationRun:
    def __init__(self, trainer: Any, options: Options, phase: Phase) -> None:
        """Before the loop runs. It then has ``no_grad`` in place of inference mode, as it has under FSDP or gloo.

        Inference mode hides the version counters that guards read, and the operators that analysis looks for.
        """
        self._trainer, self._options, self._phase = trainer, options, phase
        self._session: Session | None = None
        self._cleanup = ExitStack()
        self.logged_values = self._cleanup.enter_context(LoggedValues(trainer))
        if not any(tensor.is_inference() for tensor in _kept_tensors(trainer)):  # it could not be updated
            loop = getattr(trainer, f"{phase.value}_loop")
            self._cleanup.enter_context(swapped([(vars(loop), "inference_mode", False)]))

    def begin(self) -> None:
        trainer, phase = self._trainer, self._phase
        options = replace(self._options, tune_seconds=None, plan=None)
        session = self._session = Session(trainer.lightning_module, options, trainer.strategy.root_device, Loop())
        self._cleanup.callback(session.close)
        session.begin(phase, batches_in(trainer, phase))
        interceptor = inside(partial(session.step, phase), trainer.strategy, _STEPS[phase])
        self._cleanup.enter_context(swapped([interceptor.placed()]))

    def records(self) -> tuple[RegionRecord, ...]:
        return self._session.report().evaluation if self._session else ()

    def close(self) -> None:
        self._cleanup.close()


def _kept_tensors(trainer: Any) -> Iterator[Tensor]:
    """Those of the model and the callbacks, such as a metric's state."""
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]
    roots = [each for each in (trainer.lightning_module, *held) if isinstance(each, nn.Module)]
    attributes = (vars(member).values() for root in roots for member in root.modules())
    own = chain(attributes, map(members.parameters, roots), map(nn.Module.buffers, roots))
    return (value for value in chain(held, *own) if isinstance(value, Tensor))
