import json
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import pytest

from lightning_fastpath.core import storage
from lightning_fastpath.core.storage import FileError
from lightning_fastpath.runs import Kernel, Measurement, Run

MEASUREMENT = Measurement("eager", (2.0, 2.5), phases_ms={"forward": (1.0, 1.5)}, kernels=(Kernel("mm", 1.0, 2),))
RUN = Run("bench", "größe", "2026-01-01T00:00:00", {"torch": "2.11", "threads": 2, "cuda": None}, (MEASUREMENT,))


@pytest.fixture
def saved(tmp_path):
    RUN.save(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_a_folder_stands_for_the_record_in_it(tmp_path):
    RUN.save(f"{tmp_path}/new/logs/")
    assert os.listdir(tmp_path / "new/logs") == ["fastpath-run.json"]
    assert Run.load(tmp_path / "new/logs") == RUN


def test_a_record_of_format_1_opens_whole(saved):
    path = Path(__file__).parent / "formats/run-1.json"
    Run.load(path).save(saved)
    assert json.loads(saved.read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_survives_a_windows_editor(saved, encoding):
    saved.write_bytes(saved.read_text().replace("\n", "\r\n").encode(encoding))
    assert Run.load(saved) == RUN


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "newer release.*Upgrade"),
        ('"version": 1', '"version": true', "`version` is not"),
        ("fastpath-run", "fastpath-plan", "not a FastPath run file.*fastpath-plan"),
        ('"bench"', '"dance"', '`command` should be "fit" or'),
        ("2.5", '"2.5"', r"variants\[0\].step_ms\[1\]` should be a number"),
        ("2.5", "true", "should be a number"),
        ("2.5", "NaN", "not finite"),
        ("2.5", "1e999", "not finite"),
        ("2.5", "9" * 400, "not finite"),
        ("2.5", "-1", "negative"),
        ("2.5", "[" * 50 + "]" * 50, "nested too deeply"),
        ("2.5", "[" * 100_000, "nested too deeply"),
        ('"processes": 1', '"processes": 0', "0 processes"),
        ('"phases_ms"', '"phase_ms"', "unknown key.*Did you mean 'phases_ms'"),
        ('"name": "eager",', "", r"variants\[0\].name` is missing"),
        ('"threads": 2', '"threads": 2.5', "text or a whole number or null"),
        ('"swept": null\n}', '"swe', "damaged.*make it again"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_record_is_refused_with_its_cause(saved, old, new, message):
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(FileError, match=message):
        Run.load(saved)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"\x80\x04\x95 a pickle"), "damaged"),
        (lambda path: path.write_bytes(b"[]"), "not a FastPath run"),
        (lambda path: (path.touch(), os.truncate(path, 2**30)), "too large"),
        (lambda path: os.mkfifo(path), "not a regular file"),
    ],
)
def test_what_is_no_record_is_refused(tmp_path, make, message):
    make(tmp_path / "file")
    with pytest.raises(FileError, match=message):
        Run.load(tmp_path / "file")


def test_a_failed_write_leaves_the_old_record_and_no_litter(saved, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FileError, match="no space left"):
        replace(RUN, name="newer").save(saved)
    assert Run.load(saved) == RUN
    assert os.listdir(saved.parent) == [saved.name]


def test_what_could_not_be_read_back_is_not_written(saved):
    with pytest.raises(FileError, match="over the limit"):
        replace(RUN, name="x" * 2**25).save(saved)
    assert Run.load(saved) == RUN


def test_numbers_that_json_lacks_become_null(saved):
    replace(RUN, variants=(replace(MEASUREMENT, report={"summary": [math.inf, math.nan]}),)).save(saved)
    assert Run.load(saved).variants[0].report == {"summary": [None, None]}


@dataclass(frozen=True)
class Inner:
    switch: Literal["auto", False]
    shape: tuple[str, int] = ("x", 1)


@dataclass(frozen=True)
class Outer:
    inner: Inner | None
    names: list[str] = field(default_factory=list)
    anything: Any = None


def test_any_dataclass_can_be_stored(tmp_path):
    path = tmp_path / "plan.json"
    storage.save(path, "plan", 1, {"inner": {"switch": False, "shape": ("y", 2)}, "anything": {"a": [1]}})
    assert json.loads(path.read_text())["format"] == "fastpath-plan"
    assert storage.load(path, "plan", 2, Outer) == Outer(Inner(False, ("y", 2)), [], {"a": [1]})
    for inner, message in [({"switch": 0}, "inner.switch` should be"), ({"switch": "auto", "shape": []}, "2 entries")]:
        storage.save(path, "plan", 1, {"inner": inner})
        with pytest.raises(FileError, match=message):
            storage.load(path, "plan", 1, Outer)
