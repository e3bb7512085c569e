"""A YAML file whose mappings know their lines, and refuse a key that is given twice."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_fastpath.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_Entries = dict[Any, list[tuple[yaml.Node, yaml.Node]]]  # by key, the key and value of each time that it is given


def read_yaml(path: Path) -> Any:
    try:
        # Bytes, so that a BOM selects the encoding.
        documents = list(yaml.compose_all(path.expanduser().read_bytes(), yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_error(path, error)) from error
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the FastPath config {path}: {error}") from error
    documents = [each for each in documents if each.tag != f"{_TAG}null"]
    if len(documents) > 1:
        raise ConfigError(f"{_place(path, documents[1])}: A second YAML document begins. Remove the `---` above it.")
    return _value(path, documents[0]) if documents else None


class FileMapping(Mapping[Any, Any]):
    """A value is made when it is read, so a fault in another program's part of the file does no harm."""

    def __init__(self, path: Path, node: yaml.Node) -> None:
        self._path = path
        own: _Entries = {}
        merged: _Entries = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise ConfigError(f"{_place(path, key)}: `<<` takes a mapping, or a list of mappings.")
                    merged |= FileMapping(path, source).entries
            elif isinstance(key, yaml.ScalarNode):
                own.setdefault(key.value if key.tag == f"{_TAG}str" else _value(path, key), []).append((key, value))
            else:
                raise ConfigError(f"{_place(path, key)}: A key is a word. Quote what is in brackets or braces.")
        self.entries: _Entries = merged | own

    def __getitem__(self, key: Any) -> Any:
        (name, value), *again = self.entries[key]
        if again:
            raise ConfigError(
                f"{_place(self._path, again[0][0])}: `{key}` is given twice, and the one on line "
                f"{name.start_mark.line + 1} would be lost. Keep one, or join them."
            )
        return _value(self._path, value, key)

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def place(self, key: Any) -> str:
        """The file and line of a key."""
        return _place(self._path, self.entries[key][0][0])


def _value(path: Path, node: yaml.Node, key: Any = None) -> Any:
    if isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
        return FileMapping(path, node)
    if isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
        return [_value(path, item, key) for item in node.value]
    if node.tag == f"{_TAG}int" and re.fullmatch(r"0\d+", node.value):
        return int(node.value)  # YAML 1.1 would read 060 as 48
    try:
        return yaml.SafeLoader("").construct_document(node)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        what, kind = "a key" if key is None else f"the value of `{key}`", node.tag.removeprefix(_TAG)
        raise ConfigError(
            f"{_place(path, node)}: YAML takes {what} for a {kind}, and cannot read it. Quote it if it is text."
        ) from error


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark, start = error.problem_mark or error.context_mark, error.context_mark
    line = f", line {mark.line + 1}" if mark else ""
    context = f" ({error.context}, from line {start.line + 1})" if start and error.context else ""
    is_glob = "alias" in f"{error.context} {error.problem}"
    fix = "Quote a glob that starts with `*`." if is_glob else "Check brackets and quotes, and indent with spaces."
    return f"Cannot read the FastPath config {path}{line}: {error.problem}{context}. {fix}"


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
