"""A call into a sub-module, by its dotted path."""

from dataclasses import dataclass, field


def join_path(*parts: str) -> str:
    return ".".join(part for part in parts if part)


@dataclass(frozen=True)
class Call:
    """A call of a sub-module's method, with the calls into other sub-modules that it made."""

    module_path: str
    method: str = "forward"
    children: tuple["Call", ...] = field(default=(), compare=False)

    @property
    def path(self) -> str:
        if self.method == "forward" and self.module_path:
            return self.module_path
        return join_path(self.module_path, self.method)
