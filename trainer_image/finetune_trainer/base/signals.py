"""Lets every rank abandon generating or grading once any pod has got a signal to stop.

That work can take longer than the grace period, and the ranks do not meet during it. All of them are needed to save a
checkpoint, so those of the other pods must hear of the signal too.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from finetune_trainer.base.liveness import POLL_SECONDS
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import new_host_axis


class Interrupted(Exception):
    """A signal has asked a pod to stop, so generating or grading was abandoned."""


class SharedSignals:
    """Every rank builds one and makes the same calls."""

    def __init__(self, channel: RankChannel) -> None:
        self._channel = channel
        self._peers = new_host_axis()

    @contextmanager
    def watching(self) -> Iterator[Callable[[], None]]:
        """Collective. Yields a function that raises Interrupted if some rank has got a signal, and never blocks."""
        done, signalled = threading.Event(), threading.Event()

        def share() -> None:
            is_busy = True
            while is_busy and not signalled.is_set():
                is_busy, has_signal = self._peers.any(not done.wait(POLL_SECONDS), self._channel.stop_requested())
                if has_signal:
                    signalled.set()

        def raise_if_signalled() -> None:
            if signalled.is_set() or self._channel.stop_requested():
                raise Interrupted

        thread = threading.Thread(target=share, name="signals", daemon=True)
        thread.start()
        yield raise_if_signalled
        # After an error this is skipped, because a rank that fails must not wait for the others.
        done.set()
        thread.join()
