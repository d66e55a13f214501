"""What SIGTERM and Ctrl-C do to a launcher."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Interrupted(BaseException):
    """A stop signal arrived while there was nothing to save."""


def interrupt(_: int) -> None:
    raise Interrupted


@contextmanager
def on_stop_signal(action: Callable[[int], None]) -> Iterator[None]:
    """Calls `action` for each stop signal during the block.

    A handler is needed even to exit at once, because a container's PID 1 ignores signals that it does not handle.
    """

    def handle(number: int, _: FrameType | None) -> None:
        action(number)

    # Under nohup, SIGHUP stays ignored.
    handled = [s for s in _SIGNALS if not (s == signal.SIGHUP and signal.getsignal(s) == signal.SIG_IGN)]
    previous = {number: signal.signal(number, handle) for number in handled}
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)  # `__main__` blocks them during its imports.
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
