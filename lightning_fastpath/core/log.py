"""The package's logger. At DEBUG it has each change of state, and each exception that was not passed on."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

State = TypeVar("State")
Kinds = type[Exception] | tuple[type[Exception], ...]

logger = logging.getLogger("lightning_fastpath")


class StateMachine(Generic[State]):
    """Holds one frozen state. ``move`` is the only function in the package that changes a state."""

    __slots__ = ("_name", "state")

    def __init__(self, name: str, state: State) -> None:
        self._name, self.state = name, state

    def move(self, state: State, why: object) -> None:
        logger.debug("%s: %s -> %s (%s)", self._name, type(self.state).__name__, type(state).__name__, str(why))
        self.state = state


def log_swallowed(what: object, error: BaseException) -> None:
    logger.debug("%s", str(what), exc_info=error)


@dataclass(frozen=True, slots=True)
class handling:
    """An exception of these kinds goes to ``handle``, and no further.

    Not a generator, which on Python 3.12 would keep the exception, and the tensors in its frames, until a collection.
    """

    kinds: Kinds
    handle: Callable[[Exception], None]

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self.kinds):
            return False
        self.handle(error)
        return True


def swallowing(kinds: Kinds, what: str) -> handling:
    """``contextlib.suppress`` that logs."""
    return handling(kinds, partial(log_swallowed, what))


@contextmanager
def demoting(name: str) -> Iterator[None]:
    """Another logger's warnings, on this thread, become our debug messages."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING or threading.get_ident() != thread:
            return True
        logger.debug("%s: %s", name, record.getMessage())
        return False

    logging.getLogger(name).addFilter(passes)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(passes)
