"""Writing to the Trainer's loggers."""

import io
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

from lightning_fastpath._compat import tensorboard
from lightning_fastpath.integrations.lightning.internals import prefixed
from lightning_fastpath.integrations.lightning.namespaces import NAMESPACES

Rows = Sequence[tuple[int, dict[str, float]]]  # steps with their scalars
_QUEUED_EVENTS = 10  # that TensorBoard's writer takes without a wait


def folder_of(trainer: Any) -> Path | None:
    """The first local folder of logs. Not ``trainer.log_dir``, which is a collective."""
    for logger in trainer.loggers:
        if _is_local(folder := getattr(logger, "log_dir", None)):
            return Path(folder)
        if _is_local(logger.save_dir):  # all runs share it, so go where Lightning puts this run's checkpoints
            version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
            return Path(logger.save_dir, str(logger.name), version)
    return None


def _is_local(folder: Any) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(folder, str | os.PathLike) and "://" not in str(folder)


def log_text(logger: Any, tag: str, text: str, step: int) -> None:
    """Indented, because TensorBoard reads Markdown."""
    if any(isinstance(logger, namespace.loggers.TensorBoardLogger) for namespace in NAMESPACES):
        logger.experiment.add_text(tag, "\n".join(f"    {line}" for line in text.splitlines()), step)


def log_scalars(logger: Any, rows: Rows) -> None:
    if writer := _open_event_writer(logger):
        _write_events(writer, [(step, prefixed(logger, scalars)) for step, scalars in rows])
    else:
        for step, scalars in rows:
            logger.log_metrics(scalars, step=step)


def _write_events(writer: Any, rows: Rows) -> None:
    """One for each step. ``log_metrics`` writes one for each scalar, at four times the cost."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    events, now = [], time.time()
    for step, scalars in rows:
        events.append(event := Event(wall_time=now, step=step))
        add = event.summary.value.add
        for tag, value in scalars.items():
            add(tag=tag, simple_value=value)
    # With more, this thread and the writer's would hand each other the GIL several times for each event.
    if len(events) > _QUEUED_EVENTS and _is_local(writer.get_logdir()):
        encoder = RecordWriter(records := io.BytesIO())
        for event in events:
            encoder.write(event.SerializeToString())
        tensorboard.append_records(writer, records.getvalue())
    else:
        for event in events:
            writer.add_event(event)


def _open_event_writer(logger: Any) -> Any:
    """Of a stock TensorBoardLogger. The end of a fit closes it, and ``log_metrics`` opens it again."""
    is_stock = any(type(logger) is namespace.loggers.TensorBoardLogger for namespace in NAMESPACES)
    is_torchs = is_stock and type(logger.experiment).__module__.startswith("torch.")  # and not tensorboardX's
    return logger.experiment.file_writer if is_torchs else None
