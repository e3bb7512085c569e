"""Finds FastPath's options in a config, which other programs may read too."""

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lightning_fastpath.config import OPTION_NAMES, as_switch, is_switched_off, parse_general_options, plain
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.yaml_file import FileMapping, read_yaml

Source = Mapping[str, Any] | str | os.PathLike[str]
T = TypeVar("T")

_SWITCHES = ("channels_last", "group_norm", "throughput")  # FastPath's other arguments
_SELDOM_OTHERS = ("regions", "exclude", "cuda_graphs", "backend_options")  # other programs have a `backend` too


def build_from_config(source: Source, build: Callable[..., T]) -> T:
    """``build(**options)``, with those at the top of a mapping or YAML file, or under ``[model.]fastpath``.

    If it refuses an option of a file, the error names the line.
    """
    try:
        section = _section(source)
        options = {str(key): plain(value) for key, value in section.items()}
    except RecursionError:
        raise ConfigError("The FastPath config holds itself, or is nested too deeply. Check its aliases.") from None
    try:
        return build(**options)
    except ConfigError as error:
        if not isinstance(section, FileMapping):
            raise
        raise ConfigError(f"{_place_of(error, section, build)}: {error}") from None


def read_config(source: Source) -> dict[str, Any]:
    """The options, checked as far as that is possible without torch, which the rewrites need."""

    def checked(**options: Any) -> dict[str, Any]:
        parse_general_options(options)
        return options

    return build_from_config(source, checked)


def _place_of(error: ConfigError, section: FileMapping, build: Callable[..., Any]) -> str:
    """Give ``build`` more and more of the file, until it raises the same error."""
    given: dict[str, Any] = {}
    for key, value in section.items():
        parts = _growing_regions(value) if key == "regions" and isinstance(value, list) else ()
        for place, part in [*parts, (section.place(key), value)]:
            given[str(key)] = plain(part)
            try:
                build(**given)
            except ConfigError as other:
                if other.args == error.args:
                    return place
    return section.place(key)


def _growing_regions(entries: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    for index, entry in enumerate(entries):
        if isinstance(entry, FileMapping):
            part = {"path": entry["path"]} if "path" in entry else dict(entry)
            for name in entry:
                part = {**part, name: entry[name]}
                yield entry.place(name), [*entries[:index], part]


def _section(source: Source) -> Mapping[Any, Any]:
    top: Any = read_yaml(Path(source)) if isinstance(source, str | os.PathLike) else source
    values, where = top, f"{source}, line 1: " if top is not source else ""
    if isinstance(top, Mapping):
        in_model = isinstance(top.get("model"), Mapping) and "fastpath" in top["model"]
        holder = top["model"] if in_model else top
        if "fastpath" in holder:
            values, where = holder["fastpath"], _where(holder, "fastpath")
            _reject_strays([(holder, "fastpath"), *([(top, "model")] if in_model else [])], values)
    if values is None or as_switch(values) is True:
        return {}
    if is_switched_off(values):
        raise ConfigError(f"{where}This config switches FastPath off. Leave the plugin out, or set `fastpath: true`.")
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"{where}A FastPath config is true, false or a mapping of options, not {type(values).__name__}. "
            "Write each option as `name: value`."
        )
    return values


def _reject_strays(levels: Sequence[tuple[Mapping[Any, Any], str]], section: Any) -> None:
    """An option beside the section is never read. ``levels`` go outwards, each with its key that leads to ours.

    In a file that other programs read too, a `backend` or an `optimizer` may well be theirs. There it counts as ours
    if it comes straight after the section, as a line does that lacks its indent, and has one of our values.
    """
    is_shared = any(key != own and not _is_option_like(key) for level, own in levels for key in level)
    follows = section is None or isinstance(section, Mapping)  # nothing can be indented under `fastpath: true`
    for level, own in levels:
        keys = list(level)
        later, earlier = keys[keys.index(own) + 1 :], keys[: keys.index(own)]
        for key in (*later, *earlier):
            follows = follows and (key in earlier or _is_option_like(key))
            if re.match(r"(model\.)?fastpath($|\.)", str(key), re.IGNORECASE):
                is_stray = key != "fastpath" or plain(level[key]) != plain(section)
            elif not is_shared:
                is_stray = key not in ("optimizer", "enabled") or _is_our_value(key, level[key])
            else:
                is_suspect = key in _SELDOM_OTHERS or (follows and key in later)
                has_own = isinstance(section, Mapping) and key in section
                is_stray = is_suspect and not has_own and _is_our_value(key, level[key])
            if is_stray:
                name = ".".join(own for _, own in reversed(levels))
                raise ConfigError(
                    f"{_where(level, key)}`{key}` is outside `{name}`, so FastPath would not read it. Indent it under "
                    f"`{name}:`. If another program reads it, give FastPath a `{key}` of its own."
                )


def _is_option_like(key: Any) -> bool:
    """An option's name, perhaps misspelt."""
    return bool(difflib.get_close_matches(str(key), [*OPTION_NAMES, *_SWITCHES], n=1, cutoff=0.88))


def _is_our_value(key: Any, value: Any) -> bool:
    if key == "backend":
        return bool(re.match(r"auto$|eager|inductor|thunder|aot_|cudagraphs", str(value), re.IGNORECASE))
    if key in _SWITCHES:
        return as_switch(value) in (True, False, "auto", "triton", "apex")
    if key == "enabled":  # many programs have one, and if it is true nothing is lost
        return is_switched_off(value)
    if key not in OPTION_NAMES:
        return False
    try:
        parse_general_options({key: plain(value)})
    except ConfigError:
        return False
    return value is not None


def _where(mapping: Mapping[Any, Any], key: Any) -> str:
    return f"{mapping.place(key)}: " if isinstance(mapping, FileMapping) else ""
