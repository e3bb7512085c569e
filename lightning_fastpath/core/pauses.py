"""Tells the user of work that holds a step up."""

import threading
import time
from collections.abc import Callable

NOTABLE_SECONDS = 2.0


class Pause:
    """It is announced only once it has lasted, since how long it will take is not known."""

    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say, self._what = say, ""
        self.began: float | None = None
        self._timer: threading.Timer | None = None

    @property
    def seconds(self) -> float:
        return 0.0 if self.began is None else time.monotonic() - self.began

    def begin(self, what: str) -> None:
        """Several short pieces of work in one step are one pause. The line names the latest."""
        self._what, self.began = what, self.began or time.monotonic()
        if self._say and not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(NOTABLE_SECONDS, self._announce, [self._say])
            self._timer.daemon = True
            self._timer.start()

    def end(self) -> None:
        self.began = None
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _announce(self, say: Callable[[str], None]) -> None:
        say(f"FastPath: {self._what}")
