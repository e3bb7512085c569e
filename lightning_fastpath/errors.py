"""What FastPath raises and warns with."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """An option or path is wrong, or asks for something that cannot exist here."""


class FallbackError(RuntimeError):
    """A region had to fall back, and ``strict=True`` forbids that."""


class FastPathWarning(UserWarning):
    """Something runs slower than was asked for. Results are not affected, unless it names a last good step."""


def nearest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names closest to ``word``."""
    names = list(valid)
    close = difflib.get_close_matches(str(word), names, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    more = ", ..." if len(names) > 16 else ""
    return f"Valid: {', '.join(map(repr, names[:16]))}{more}." if names else ""


def original(error: BaseException) -> BaseException:
    """Dynamo wraps what a backend raised."""
    return getattr(error, "inner_exception", error)


def summarize(error: BaseException) -> str:
    """One line of an exception, for a warning or a report."""
    cause = original(error)
    lines = str(cause).strip().splitlines()
    return f"{type(cause).__name__}: {lines[0][:240]}" if lines else type(cause).__name__
