"""Tells the user of work that holds a step up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

NOTABLE_SECONDS = 2.0


@contextmanager
def announced(say: Callable[[str], None] | None, what: str) -> Iterator[None]:
    """Only once it has lasted, since how long it will take is not known."""
    if say is None:
        yield
        return
    timer = threading.Timer(NOTABLE_SECONDS, say, [f"FastPath: {what}"])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
