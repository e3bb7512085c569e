"""Writing to the Trainer's loggers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

from lightning_fastpath.integrations.lightning.namespaces import NAMESPACES

Rows = Sequence[tuple[int, dict[str, float]]]  # steps with their scalars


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
    if path := _event_file(logger):
        from lightning_fastpath.integrations.lightning import event_files  # it needs TensorBoard

        event_files.append(path, rows)
        return
    for step, scalars in rows:
        logger.log_metrics(scalars, step=step)


def _event_file(logger: Any) -> str | None:
    """Only where TensorBoard itself appends by opening the file anew, as it does for each scalar."""
    if not any(type(logger) is namespace.loggers.TensorBoardLogger for namespace in NAMESPACES):
        return None
    try:
        writer = logger.experiment._get_file_writer().event_writer
        appends = type(writer._general_file_writer.fs).__name__ == "LocalFileSystem"
        return writer._file_name if appends and not logger._prefix else None
    except AttributeError:
        return None
