"""The file behind torch's ``FileWriter`` for TensorBoard."""

from typing import Any


def append_records(writer: Any, records: bytes) -> None:
    """From this thread, once the writer's own has nothing left to write."""
    writer.flush()
    writer.event_writer._general_file_writer.write(records)
