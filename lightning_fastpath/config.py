"""Validated options."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from lightning_fastpath.errors import ConfigError, nearest

Switch = Literal["auto"] | bool
Backend = str | Callable[..., Any]

_WORDS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
TUNE_SECONDS = 300.0
_CHOICES: dict[str, tuple[Any, ...]] = {
    "cuda_graphs": ("auto", True, False),
    "optimizer": ("auto", "torch", "apex", False),
    "verify": (True, False),
    "strict": (True, False),
    "wait_for_compiler": (True, False),
    "enabled": (True, False),
}


@dataclass(frozen=True)
class Option:
    """One that a rewrite declares. It can be set for all regions or for one."""

    name: str
    choices: tuple[str | bool, ...]  # the default comes first

    @property
    def default(self) -> str | bool:
        return self.choices[0]


@dataclass(frozen=True)
class RegionOptions:
    """The options that may differ from one region to the next. A rewrite reads its own as ``options[option]``."""

    backend: Backend = "auto"
    backend_options: Mapping[str, Any] = field(default_factory=dict)
    cuda_graphs: Switch = "auto"
    verify: bool = True
    strict: bool = False
    is_named: bool = False  # the user has asked for the region or for something in it, so it stays even if slower
    of_rewrites: Mapping[str, str | bool] = field(default_factory=dict)

    def __getitem__(self, option: Option) -> str | bool:
        return self.of_rewrites.get(option.name, option.default)

    def sets(self, option: Option) -> bool:
        return self[option] != option.default

    def changed(self, values: Mapping[str, Any]) -> "RegionOptions":
        """By name, whether they are a rewrite's or not."""
        own = {name: value for name, value in values.items() if name in _OWN_FIELDS}
        others = {name: value for name, value in values.items() if name not in own}
        return replace(self, **{"of_rewrites": {**self.of_rewrites, **others}, **own})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A checkpoint of release 0.1.0 may hold a pickled FastPath, in which the rewrites' options are fields."""
        vars(self).update(vars(RegionOptions().changed(state)))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """A rewrite's option is an attribute too, as it was released."""
            try:
                return vars(self)["of_rewrites"][name]
            except KeyError:
                raise AttributeError(name) from None


@dataclass(frozen=True)
class RegionRule:
    pattern: str
    options: RegionOptions


@dataclass(frozen=True)
class Options:
    defaults: RegionOptions = field(default_factory=RegionOptions)
    regions: tuple[RegionRule, ...] | None = None  # None: find them
    exclude: tuple[str, ...] = ()
    optimizer: str | Literal[False] = "auto"
    tune_seconds: float | None = None
    plan: str | None = None
    wait_for_compiler: bool = False
    enabled: bool = True

    @property
    def region_options(self) -> list[RegionOptions]:
        """Every set of options that some region may run with."""
        return [self.defaults] if self.regions is None else [rule.options for rule in self.regions]

    @property
    def is_strict(self) -> bool:
        return any(each.strict for each in self.region_options)


_OWN_FIELDS = tuple(option.name for option in fields(RegionOptions))
_REGION_KEYS = tuple(name for name in _OWN_FIELDS if name not in ("is_named", "of_rewrites"))
_RUN_KEYS = ("regions", "exclude", "optimizer", "tune", "plan", "wait_for_compiler", "enabled")
OPTION_NAMES = (*_RUN_KEYS, *_REGION_KEYS)  # the rewrites declare more


def parse_options(
    values: Mapping[str, Any], also_valid: Iterable[str] = (), declared: Sequence[Option] = ()
) -> Options:
    """``also_valid`` names the caller's own options, so that a misspelt one gets a suggestion."""
    _reject_unknown(values, [*_RUN_KEYS, *_region_keys(declared), *also_valid], "FastPath option")
    unset = RegionOptions(of_rewrites={option.name: option.default for option in declared})
    defaults = _region_options(unset, values, declared)
    return Options(
        defaults=defaults,
        regions=_rules(values.get("regions", "auto"), defaults, declared),
        exclude=tuple(_pattern(entry, "exclude") for entry in _entries(values.get("exclude"), "exclude")),
        optimizer=parse_choice("optimizer", values.get("optimizer", "auto")),
        tune_seconds=_tune_seconds(values.get("tune")),
        plan=_plan_path(values.get("plan")),
        wait_for_compiler=parse_choice("wait_for_compiler", values.get("wait_for_compiler", False)),
        enabled=parse_choice("enabled", values.get("enabled", True)),
    )


def parse_general_options(values: Mapping[str, Any]) -> Options:
    """Any other key is passed over. It may be a rewrite's, and the rewrites cannot be imported without torch."""

    def general(entry: Any, names: Sequence[str]) -> Any:
        return {key: entry[key] for key in entry if key in names} if isinstance(entry, Mapping) else entry

    known = general(values, OPTION_NAMES)
    if isinstance(regions := known.get("regions"), list | tuple | Mapping):
        known["regions"] = [general(entry, ("path", *_REGION_KEYS)) for entry in _entries(regions, "regions")]
    return parse_options(known)


def _tune_seconds(value: Any) -> float | None:
    if value is True or (isinstance(value, str) and as_switch(value) is True):  # 1 is a second
        return TUNE_SECONDS
    if value is None or is_switched_off(value):
        return None
    with suppress(TypeError, ValueError):
        if float(value) >= 0:
            return float(value) or None
    raise ConfigError(f"`tune` is true, false or the seconds that the search may take, not {value!r}.")


def _plan_path(value: Any) -> str | None:
    if value is None or value == "" or is_switched_off(value):
        return None
    if not isinstance(value, str | os.PathLike) or as_switch(value) is True:
        raise ConfigError(
            f"`plan` is the path of a file, not {value!r}. Quote a name that looks like a number or a date. "
            "`tune=True` makes one."
        )
    return os.path.expanduser(value)


def parse_choice(name: str, value: Any, choices: Sequence[Any] = ()) -> Any:
    choices = choices or _CHOICES[name]
    chosen = as_switch(value)
    if not isinstance(chosen, str | bool) or chosen not in choices:
        raise ConfigError(f"`{name}` cannot be {value!r}. {nearest(value, map(str, choices))}")
    return chosen


def is_switched_off(value: Any) -> bool:
    return as_switch(value) is False


def plain(value: Any) -> Any:
    """Built-in containers in place of OmegaConf's or a file's."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


def as_switch(value: Any) -> Any:
    if isinstance(value, str):
        word = value.strip().lower()
        return _WORDS.get(word, word)
    return bool(value) if isinstance(value, int) and value in (0, 1) else value


def _reject_unknown(values: Mapping[str, Any], valid: Sequence[str], what: str) -> None:
    for key in values:
        if key not in valid:
            raise ConfigError(f"Unknown {what} {key!r}. {nearest(key, valid)}")


def _region_keys(declared: Sequence[Option]) -> list[str]:
    return [*_REGION_KEYS, *(option.name for option in declared)]


def _region_options(base: RegionOptions, values: Mapping[str, Any], declared: Sequence[Option]) -> RegionOptions:
    changes = {key: parse_choice(key, values[key]) for key in _REGION_KEYS if key in values and key in _CHOICES}
    for option in declared:
        if option.name in values:
            changes[option.name] = parse_choice(option.name, values[option.name], option.choices)
    if "backend" in values:
        backend = values["backend"]
        if not isinstance(backend, str) and not callable(backend):
            raise ConfigError(f'`backend` is a name or a callable, not {backend!r}. Use "eager" for no compiler.')
        if isinstance(backend, str) and backend.strip().lower() in ("auto", "eager", "inductor", "thunder"):
            backend = backend.strip().lower()
        if backend != base.backend:
            changes.update(backend=backend, backend_options={})  # one backend's options mean nothing to another
    if (backend_options := values.get("backend_options")) is not None:
        if not isinstance(backend_options, Mapping):
            raise ConfigError(f"`backend_options` is a mapping, not {backend_options!r}.")
        changes["backend_options"] = plain(backend_options)
    options = base.changed(changes)
    wishes = (options.cuda_graphs, options.backend, *(options[option] for option in declared if options.sets(option)))
    is_named = options.is_named or bool(options.backend_options) or any(wish not in ("auto", False) for wish in wishes)
    return replace(options, is_named=is_named)


def _entries(value: Any, name: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, Mapping):
        return [value]
    if not isinstance(value, Sequence | set):
        raise ConfigError(f"`{name}` is a list of dotted paths such as 'unet', not {type(value).__name__}.")
    return list(value)


def _pattern(entry: Any, name: str) -> str:
    if isinstance(entry, int) and not isinstance(entry, bool):
        return str(entry)  # a child of a Sequential, unquoted in YAML
    if not isinstance(entry, str) or not entry.strip():
        shown = repr(entry) if isinstance(entry, str) else type(entry).__name__
        fix = " Quote one that looks like a number, or like yes or no." if isinstance(entry, float | bool) else ""
        raise ConfigError(f"Each entry of `{name}` is a dotted path such as 'unet' or 'vae.encode', not {shown}.{fix}")
    return entry.strip()


def _rules(value: Any, defaults: RegionOptions, declared: Sequence[Option]) -> tuple[RegionRule, ...] | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "auto"):
        return None
    rules: dict[str, RegionRule] = {}
    for entry in _entries(value, "regions"):
        if not isinstance(entry, Mapping):
            entry = {"path": entry}
        _reject_unknown(entry, ["path", *_region_keys(declared)], "region option")
        if "path" not in entry:
            raise ConfigError(f"The entry {dict(entry)!r} of `regions` needs a `path`.")
        pattern = _pattern(entry["path"], "regions")
        rule = RegionRule(pattern, _region_options(replace(defaults, is_named=True), entry, declared))
        if rules.setdefault(pattern, rule) != rule:
            raise ConfigError(f"`regions` lists {pattern!r} twice, with different options. Join the two entries.")
    return tuple(rules.values())
