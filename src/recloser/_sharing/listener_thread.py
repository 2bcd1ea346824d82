"""Running listeners for the changes that arrive from other workers."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

MOST_WAITING = 1000


class ListenerThread:
    """Does work in order on a thread of its own, so that a slow listener holds up no sharing."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque(maxlen=MOST_WAITING)
        self._thread: threading.Thread | None = None

    def add(self, work: Callable[[], None]) -> None:
        self._waiting.append(work)
        self.resume()

    def resume(self) -> None:
        """Start the thread if there is work. It ends when there is none, or a listener exits."""
        if self._waiting and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="recloser-events", daemon=True)
            with suppress(RuntimeError):  # If no thread can start now, the next call tries again.
                self._thread.start()

    def _run(self) -> None:
        while self._waiting:
            self._waiting.popleft()()
