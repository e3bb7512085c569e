"""What a run logged, and FastPath's report if it was on, as one JSON file."""

import json
from pathlib import Path

from lightning.pytorch import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def write_summary(trainer: Trainer, folder: Path) -> None:
    if not trainer.is_global_zero:
        return
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    scalars = {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    report = next((each.report().to_dict() for each in trainer.callbacks if hasattr(each, "report")), None)
    (folder / "summary.json").write_text(json.dumps({"scalars": scalars, "report": report}, indent=1))
    print(f"Summary: {folder / 'summary.json'}")
