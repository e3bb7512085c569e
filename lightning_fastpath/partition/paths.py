"""What the paths and globs in the options name."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from lightning_fastpath._compat.fsdp import modules_by_path
from lightning_fastpath.config import Options
from lightning_fastpath.core.calls import Call, join_path
from lightning_fastpath.errors import ConfigError, nearest


class Paths:
    def __init__(self, root: nn.Module) -> None:
        self.modules = modules_by_path(root)
        self.first_path = {id(module): path for path, module in reversed(self.modules.items())}

    def resolve(self, pattern: str, option: str) -> list[Call]:
        """The outermost modules, or else the methods, that a path or glob names."""
        modules = self.modules
        found = self._named(pattern) or self._named(f"model.{pattern}")  # NeMo keeps its parts in an inner `model`
        if not found:
            methods = (join_path(path, name) for path, module in modules.items() for name in vars(type(module)))
            names = [*filter(None, modules), *(name for name in methods if "._" not in f".{name}")]
            model = type(modules[""]).__name__
            raise ConfigError(
                f"`{option}` has {pattern!r}, which matches nothing in {model}. {nearest(pattern, names)}"
            )
        paths = {call.path for call in found}
        outermost = (call for call in found if paths.isdisjoint(parents(call.path)))
        calls = (Call(self.first_path[id(modules[call.module_path])], call.method) for call in outermost)
        return list(dict.fromkeys(calls))

    def check(self, options: Options) -> None:
        for rule in options.regions or ():
            self.resolve(rule.pattern, "regions")
        for pattern in options.exclude:
            self.resolve(pattern, "exclude")

    def _named(self, pattern: str) -> list[Call]:
        owner, _, method = pattern.rpartition(".")
        return [Call(path) for path in self._matching(pattern) if path] or [
            Call(path, method)
            for path in self._matching(owner)
            if callable(getattr(type(self.modules[path]), method, None))
        ]

    def _matching(self, pattern: str) -> list[str]:
        if set(pattern).isdisjoint("*?["):
            return [pattern] if pattern in self.modules else []
        return [path for path in self.modules if fnmatchcase(path, pattern)]


def parents(path: str) -> Iterator[str]:
    """From the nearest to the outermost, without the root."""
    while "." in path:
        path = path.rpartition(".")[0]
        yield path
