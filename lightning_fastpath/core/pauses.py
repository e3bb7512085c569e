"""Tells the user of work that holds a step up."""

import threading
from collections.abc import Callable

NOTABLE_SECONDS = 2.0


class Pause:
    """It is announced only once it has lasted, since how long it will take is not known."""

    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say, self._what = say, ""
        self.timer: threading.Timer | None = None

    def begin(self, what: str) -> None:
        """Several short pieces of work in one step are one pause. The line names the latest."""
        self._what = what
        if self._say and not (self.timer and self.timer.is_alive()):
            self.timer = threading.Timer(NOTABLE_SECONDS, self._announce, [self._say])
            self.timer.daemon = True
            self.timer.start()

    def end(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None

    def _announce(self, say: Callable[[str], None]) -> None:
        say(f"FastPath: {self._what}")
