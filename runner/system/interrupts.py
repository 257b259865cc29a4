"""SIGTERM, handled as Ctrl-C is."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class Interrupted(KeyboardInterrupt):
    number = signal.SIGTERM


@contextlib.contextmanager
def on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # a launcher may run its jobs in threads
        yield
        return
    usual = signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted
