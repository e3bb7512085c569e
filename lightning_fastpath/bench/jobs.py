"""What one process trains, from the words on the command line."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_fastpath.config_file import read_config
from lightning_fastpath.errors import ConfigError, nearest
from lightning_fastpath.option_text import has_assignments, json_ready, parse_option_list

COMPILE_MODES = {"compile": "default", "compile-graphs": "reduce-overhead"}
_SWEEPABLE = ("batch_size", "image_size", "threads")
_MAX_VALUES = 64


@dataclass(frozen=True)
class Job:
    file: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)
    precision: str = "32-true"
    device: str = "auto"
    threads: int | None = None
    steps: int | None = None  # in a round
    name: str = "eager"
    options: dict[str, Any] | None = None  # FastPath's
    compile_mode: str | None = None
    value: int | None = None
    has_own_trainer: bool = False  # the function also takes a `stopwatch` callback and a `folder`, and calls `fit`
    caches: str | None = None  # the compilers' folder, which is in the worker's temporary one unless it is absolute

    @property
    def label(self) -> str:
        return self.name if self.value is None else f"{self.name}@{self.value}"


def parse_target(text: str) -> tuple[str, str]:
    file, _, function = text.rpartition(":")
    if not file or not function.isidentifier():
        raise ConfigError(f"{text!r} names no function. Write FILE.py:FUNCTION, such as train.py:build.")
    if not os.path.isfile(path := os.path.expanduser(file)):
        raise ConfigError(f"There is no file {file}. Check the path in FILE.py:FUNCTION.")
    return path, function


def with_variants(job: Job, texts: Sequence[str]) -> list[Job]:
    jobs, seen = [], Counter[str]()
    for text in map(str.strip, texts):
        variant = _variant(job, text)
        seen[variant.name] += 1
        count = seen[variant.name]
        jobs.append(replace(variant, name=f"{variant.name}-{count}") if count > 1 else variant)
    return jobs


def parse_sweep(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.partition("=")
    name = name.strip().replace("-", "_")
    if name not in _SWEEPABLE:
        raise ConfigError(f"--vary cannot vary {name!r}. {nearest(name, _SWEEPABLE)}")
    values: set[int] = set()
    for part in listed.split(","):
        found = re.fullmatch(r"([1-9]\d{0,8})(?:\.\.([1-9]\d{0,8})(?::([1-9]\d{0,8}))?)?", part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)) if found else ()
        if not span:
            raise ConfigError(f"--vary cannot take {part!r}. Write {name}=1,2,4 or {name}=110..120 or {name}=8..64:8.")
        values.update(span[: _MAX_VALUES + 1])
    if not 2 <= len(values) <= _MAX_VALUES:
        raise ConfigError(f"--vary needs from 2 to {_MAX_VALUES} values. List them, or give a step, as in 8..64:8.")
    return name, sorted(values)


def at_value(job: Job, swept: str, value: int) -> Job:
    if swept == "threads":
        return replace(job, threads=value, value=value)
    return replace(job, arguments={**job.arguments, swept: value}, value=value)


def _variant(job: Job, text: str) -> Job:
    if text == "eager" or text in COMPILE_MODES:
        return replace(job, name=text, compile_mode=COMPILE_MODES.get(text))
    if text == "fastpath":
        return replace(job, name=text, options={})
    if has_assignments(text):
        return replace(job, name=text, options=parse_option_list(text, "--variant"))
    if text.endswith((".yaml", ".yml")) or os.path.isfile(text):
        return replace(job, name=Path(text).stem, options=json_ready(read_config(text), text))
    hint = nearest(text, ["eager", "fastpath", *COMPILE_MODES])
    raise ConfigError(f"Unknown variant {text!r}. {hint} FastPath's options also do, as KEY=VALUE,... or a YAML file.")
