"""A Trainer's ``validate``, ``test`` or ``predict``, outside a ``fit``."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_fastpath.config import Options
from lightning_fastpath.core import members
from lightning_fastpath.core.allocation import make_workspaces
from lightning_fastpath.core.patching import inside, swapped
from lightning_fastpath.integrations.lightning.logged_values import LoggedValues
from lightning_fastpath.integrations.lightning.progress import Progress, batches_in
from lightning_fastpath.records import RegionRecord
from lightning_fastpath.runtime.ddp import StaticGraph
from lightning_fastpath.runtime.evaluation import (
    Evaluation,
    LongEvaluation,
    PlainEvaluation,
    can_have_graphs,
    may_compile,
)
from lightning_fastpath.session import Phase

_STEPS = {Phase.VALIDATE: "validation_step", Phase.TEST: "test_step", Phase.PREDICT: "predict_step"}


class EvaluationRun:
    def __init__(self, trainer: Any, options: Options, phase: Phase) -> None:
        """Before the loop runs. It then has ``no_grad`` in place of inference mode, as it has under FSDP or gloo.

        Inference mode hides the version counters that guards read, and the operators that analysis looks for.
        """
        self._trainer, self._options, self._phase = trainer, options, phase
        self._evaluation: Evaluation | None = None
        self._cleanup = ExitStack()
        self.logged_values = self._cleanup.enter_context(LoggedValues(trainer))
        if not any(tensor.is_inference() for tensor in _kept_tensors(trainer)):  # it could not be updated
            loop = getattr(trainer, f"{phase.value}_loop")
            self._cleanup.enter_context(swapped([(vars(loop), "inference_mode", False)]))

    def begin(self) -> None:
        trainer, options, phase = self._trainer, self._options, self._phase
        model, device, batches = trainer.lightning_module, trainer.strategy.root_device, batches_in(trainer, phase)
        if not can_have_graphs(model, options, device):  # the strategy may have sharded it since
            return
        make_workspaces(device)
        if may_compile(options, batches, device, trainer.num_devices):
            say = Progress(trainer).say
            self._evaluation = LongEvaluation(phase.value, model, options, device, trainer.num_devices, say)
        else:
            self._evaluation = PlainEvaluation(phase.value, model, options, device, StaticGraph())
        self._cleanup.callback(self._evaluation.close)
        self._evaluation.begin(batches, has_room=True)
        self._cleanup.enter_context(swapped([inside(self._evaluation.step, trainer.strategy, _STEPS[phase]).placed()]))

    def records(self) -> tuple[RegionRecord, ...]:
        return self._evaluation.records() if self._evaluation else ()

    def close(self) -> None:
        self._cleanup.close()


def _kept_tensors(trainer: Any) -> Iterator[Tensor]:
    """Those of the model and the callbacks, such as a metric's state."""
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]
    roots = [each for each in (trainer.lightning_module, *held) if isinstance(each, nn.Module)]
    attributes = (vars(member).values() for root in roots for member in root.modules())
    own = chain(attributes, map(members.parameters, roots), map(nn.Module.buffers, roots))
    return (value for value in chain(held, *own) if isinstance(value, Tensor))
