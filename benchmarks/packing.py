"""Which peers take turns, and which have room on the card together."""

from collections.abc import Sequence

from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.bench.workloads import PER_VARIANT
from lightning_fastpath.runs import Run

# Roughly, for one process with its CUDA context. The other workloads take 4.
MEMORY_GIB = {
    "sd": 30, "gpt2": 18, "resnet50": 5, "t5-small": 6, "nemo-16": 11, "nemo-bf16": 11,
    "lora": 12, "lora-any": 13, "moe": 5, "whisper": 9, "wav2vec2": 12, "detr": 5, "faster-rcnn": 8, "dino": 8,
    "dcgan": 2, "lstm": 2, "gnn": 2, "tft": 2, "tabular": 2, "chemprop": 2, "scvi": 2, "asteroid": 7,
    "tutorial": 2, "bert": 6, "clip": 7, "dit": 8, "qwen": 25, "llama": 23, "convnext": 6, "efficientnet": 5,
    "vit": 7, "deeplab": 9, "sd2": 68, "lora-8b": 68,
}  # fmt: skip
_CONTEXT_GIB = 1


class Packing:
    """With an earlier record, its groups stay apart, and each peer is expected to need what it needed there."""

    def __init__(self, memory_gib: float, like: Run | None = None) -> None:
        self._memory_gib = memory_gib
        self._groups = {each.name: each.group for each in like.variants} if like else {}
        figures = like.settings.get(PER_VARIANT, {}) if like else {}
        self._peaks = {name: each["warm_up_memory_gib"] for name, each in figures.items()}

    def has_room(self, jobs: Sequence[Job]) -> bool:
        return sum(map(self._gib, jobs)) <= self._memory_gib

    def grouped(self, jobs: Sequence[Job]) -> list[list[Job]]:
        """A workload's peers stay together where they fit."""
        groups: list[list[Job]] = []
        latest: dict[tuple[str, int | None], list[Job]] = {}
        for job in jobs:
            key = job.arguments["workload"], self._groups.get(job.name)
            if key not in latest or not self.has_room([*latest[key], job]):
                latest[key] = []
                groups.append(latest[key])
            latest[key].append(job)
        return groups

    def _gib(self, job: Job) -> float:
        peak = self._peaks.get(job.name)
        return peak + _CONTEXT_GIB if peak else MEMORY_GIB.get(job.arguments["workload"], 4)
