"""Versioned JSON files: written atomically, and checked against a dataclass when read."""

import json
import math
import os
import stat
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from lightning_fastpath.errors import ConfigError, nearest

T = TypeVar("T")
FilePath = str | os.PathLike[str]

_MAX_BYTES = 16 * 2**20
_MAX_DEPTH = 32
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", NoneType: "null"}


class FileError(ConfigError):
    """A plan or a run record cannot be read or written."""


def save(path: FilePath, kind: str, version: int, content: Mapping[str, Any]) -> None:
    document = {"format": f"fastpath-{kind}", "version": version, **content}
    text = json.dumps(_finite(document), indent=1, allow_nan=False) + "\n"
    if len(text) > _MAX_BYTES:
        raise FileError(f"Cannot write {path}: it would be over the limit of {_MAX_BYTES >> 20} MiB. Record less.")
    write_atomically(path, text)


def write_atomically(path: FilePath, text: str) -> None:
    """A reader sees the old file or the new one, whenever the writer stops."""
    target = writable(path)
    partial = target.with_name(f".fastpath-{uuid.uuid4().hex}.tmp")  # not mkstemp, whose files only the owner can read
    try:
        with open(partial, "x", encoding="utf-8", errors="replace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {_cause(error)}. Choose another path.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def writable(path: FilePath) -> Path:
    """The file that ``path`` leads to, with its folder made. Call it early to fail before long work."""
    try:
        target = Path(os.path.realpath(os.path.expanduser(path)))
        is_special = target.exists() and not target.is_file()
        target.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write {path}: {_cause(error)}. Choose another path.") from error
    if is_special:
        raise FileError(f"Cannot write {path}: it is not a regular file. Give the name of a file.")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"Cannot write {path}: its folder is read-only. Choose another path.")
    return target


def load(path: FilePath, kind: str, version: int, into: type[T]) -> T:
    """``into`` is a dataclass. It may refuse its values with a ValueError."""
    data = _read(path, kind)
    try:
        document = json.loads(data)  # from bytes, so that a BOM selects the encoding
        _check_header(document, path, kind, version)
        _check_values(document, _MAX_DEPTH)
        return _build({key: value for key, value in document.items() if key not in ("format", "version")}, into, "")
    except FileError:
        raise
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:300].rstrip(".")
        raise FileError(f"The {kind} file {path} is damaged: {cause}. Restore it, or make it again.") from None


def _read(path: FilePath, kind: str) -> bytes:
    try:
        source = Path(os.path.expanduser(path))
        is_regular, data = stat.S_ISREG(source.stat().st_mode), b""
        if is_regular:  # opening a pipe would wait for ever
            with source.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot read the {kind} file {path}: {_cause(error)}. Check the path.") from error
    if not is_regular:
        raise FileError(f"Cannot read the {kind} file {path}: it is not a regular file. Give the name of a JSON file.")
    if len(data) > _MAX_BYTES:
        raise FileError(
            f"{path} is too large for a {kind} file, which has at most {_MAX_BYTES >> 20} MiB. Check the path."
        )
    return data


def _cause(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename} is not a folder"
    return str(getattr(error, "strerror", None) or error).lower()


def _check_header(document: Any, path: FilePath, kind: str, version: int) -> None:
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"fastpath-{kind}":
        other = f" (its format is {found[:40]!r})" if isinstance(found, str) else ""
        raise FileError(f"{path} is not a FastPath {kind} file{other}. Check the path.")
    written = document.get("version")
    if type(written) is not int or written < 1:
        raise ValueError("`version` is not a positive whole number")
    if written > version:
        raise FileError(
            f"{path} is from a newer release: its version is {written}, and this one reads up to {version}. "
            "Upgrade lightning-fastpath, or make the file again."
        )


def _check_values(value: Any, depth_left: int) -> None:
    if isinstance(value, dict | list):
        if not depth_left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, depth_left - 1)
    elif isinstance(value, int | float) and not abs(value) < 1e308:
        raise ValueError("it holds a number that is not finite")


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _build(value: Any, hint: Any, where: str) -> Any:
    if hint is Any or type(value) is hint:
        return value
    if hint is float and type(value) is int:
        return float(value)
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        errors = []
        for option in arguments:
            try:
                return _build(value, option, where)
            except ValueError as error:
                errors.append(error)
        if isinstance(value, dict | list):  # the fault is most likely inside it
            raise errors[0]
    elif origin is Literal:
        if any(type(value) is type(option) and value == option for option in arguments):
            return value
    elif origin in (tuple, list) and isinstance(value, list):
        is_fixed = origin is tuple and arguments and arguments[-1] is not Ellipsis
        hints = arguments if is_fixed else [arguments[0] if arguments else Any] * len(value)
        if len(hints) != len(value):
            raise ValueError(f"`{where}` should have {len(hints)} entries")
        return origin(_build(item, hints[index], f"{where}[{index}]") for index, item in enumerate(value))
    elif origin in (dict, Mapping) and isinstance(value, dict):
        inner = arguments[1] if arguments else Any
        return {key: _build(item, inner, f"{where}[{key[:40]!r}]") for key, item in value.items()}
    elif is_dataclass(hint) and isinstance(value, dict):
        return _build_dataclass(value, hint, f"{where}." if where else "")
    raise ValueError(f"`{where}` should be {_describe(hint)}")


def _build_dataclass(value: dict[str, Any], cls: Any, prefix: str) -> Any:
    hints = _field_hints(cls)
    for key in value:
        if key not in hints:
            raise ValueError(f"it has the unknown key {prefix + key[:40]!r} ({nearest(key[:40], hints).rstrip('.')})")
    for each in fields(cls):
        if each.init and each.name not in value and each.default is MISSING and each.default_factory is MISSING:
            raise ValueError(f"`{prefix}{each.name}` is missing")
    return cls(**{key: _build(item, hints[key], prefix + key) for key, item in value.items()})


@cache
def _field_hints(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls)
    return {each.name: hints[each.name] for each in fields(cls) if each.init}


def _describe(hint: Any) -> str:
    origin = get_origin(hint) or hint
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, get_args(hint)))
    if origin is Literal:
        return " or ".join(map(json.dumps, get_args(hint)))
    return _NAMES.get(origin, "a list" if origin in (tuple, list) else "a mapping")
