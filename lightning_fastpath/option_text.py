"""Options as they are typed on a command line or in the environment."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml

from lightning_fastpath.config import Options, as_switch
from lightning_fastpath.errors import ConfigError

VARIABLE = "FASTPATH"


def variable() -> bool | str:
    """Its value as a switch, or else its text, which is empty if it is not set."""
    text = os.environ.get(VARIABLE, "").strip()
    switch = as_switch(int(text) if text in ("0", "1") else text)
    return switch if isinstance(switch, bool) else text


def is_enabled(options: Options) -> bool:
    return options.enabled and variable() is not False


def has_assignments(text: str) -> bool:
    return bool(re.match(r"\w+\s*=", text)) and not os.path.isfile(text)


def parse_option_list(text: str, source: str) -> dict[str, Any]:
    """``KEY=VALUE``, joined by commas or spaces. Other commas belong to a list."""
    assignments = re.split(r"[,;\s]+(?=\w+\s*=)", text.rstrip(",; "))
    if len(options := parse_assignments(assignments, source)) < len(assignments):
        raise ConfigError(f"{source} {text!r} gives an option twice. Keep one, or write a list: exclude=a,b.")
    return options


def parse_assignments(texts: Sequence[str], flag: str) -> dict[str, Any]:
    values = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not key.isidentifier():
            raise ConfigError(f"{flag} cannot take {text!r}. Write KEY=VALUE.")
        values[key] = _value(value, flag)
    return values


def _value(text: str, flag: str) -> Any:
    if re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", text):  # YAML takes 1e-3 for a word
        with suppress(ValueError):
            return float(text)
    if text.startswith("*"):  # a glob, not YAML's alias
        return text
    try:
        return json_ready(yaml.safe_load(text), flag)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"{flag} cannot read the value {text[:80]!r}. Write it as YAML, or quote it.") from None


def json_ready(value: Any, source: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=str))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{source} holds more than plain values ({error}). Use numbers, words and lists.") from None
