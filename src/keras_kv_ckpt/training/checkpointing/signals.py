"""Putting off Ctrl-C and SIGTERM until the state is saved."""

import signal
import threading
from types import FrameType
from typing import Any


class HeldSignals:
    """Notes a signal in place of its handler. A second Ctrl-C is not held.

    Attributes:
        received: The number of the signal that waits, or 0.
    """

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def hold(self) -> None:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # Python cannot put `None` back
                self._handlers[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Puts the handlers back and delivers the signal, which ends the process as it would have."""
        while self._handlers:
            number, handler = self._handlers.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        number, self.received = self.received, 0
        if number:
            signal.raise_signal(number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        is_impatient = number == self.received == signal.SIGINT
        if self.received != signal.SIGTERM:
            self.received = number
        if is_impatient:
            self.release()
