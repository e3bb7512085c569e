"""A saved plan: what was chosen for each region, and for which model, shapes and hardware."""

from dataclasses import asdict, dataclass, make_dataclass
from typing import TYPE_CHECKING, Literal

from lightning_fastpath.core import storage
from lightning_fastpath.rewrites import declared_options

FILE_NAME = "fastpath-plan.json"
_OF_REWRITES = [option for option in declared_options() if option.default == "auto"]
SEARCHED = ("backend", "cuda_graphs", *(option.name for option in _OF_REWRITES))
_KIND, _VERSION = "plan", 1
_MAX_THREADS = 4096


@dataclass(frozen=True)
class _Choice:
    """It sets only the options that the user has left at "auto"."""

    path: str
    inputs: str  # the dtypes and sizes that it was made for
    applied: bool = True
    backend: Literal["auto", "inductor", "thunder", "eager"] = "auto"
    cuda_graphs: Literal["auto"] | bool = "auto"
    ms: float | None = None
    eager_ms: float | None = None


if TYPE_CHECKING:
    Choice = _Choice
else:  # with a field for each option of a rewrite, so that it is checked like the others when a plan is read
    _FIELDS = [(option.name, Literal[option.choices], "auto") for option in _OF_REWRITES]
    Choice = make_dataclass("Choice", _FIELDS, bases=(_Choice,), frozen=True)


@dataclass(frozen=True)
class SavedPlan:
    model: str  # a hash of its parameters' names, sizes and dtypes
    hardware: dict[str, str | int | None]
    regions: tuple[Choice, ...]
    threads: int | None = None
    fused_optimizer: bool = True

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= _MAX_THREADS:
            raise ValueError(f"`threads` is {self.threads}, and not between 1 and {_MAX_THREADS}")

    def save(self, path: storage.FilePath) -> None:
        storage.save(path, _KIND, _VERSION, asdict(self))

    @classmethod
    def load(cls, path: storage.FilePath) -> "SavedPlan":
        return storage.load(path, _KIND, _VERSION, cls)
