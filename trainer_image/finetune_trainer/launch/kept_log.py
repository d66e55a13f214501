"""Copies what a node's launcher and ranks log into the output, where it outlasts the pod."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune_api.outcome import Failure
from finetune_trainer.base.storage.entries import write_atomically
from finetune_trainer.monitoring.logs import spool_handler
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.log_files import LOGS_FOLDER, LogPart

log = logging.getLogger(__name__)

_COPY_SECONDS = 10
_PART_BYTES = 2**20


class KeptLog:
    """A log that is copied to the output in the background.

    Every process appends to one local file, so slow storage never blocks a rank.
    """

    def __init__(self, spool: Path, attempt: OutputAttempt, node_rank: int) -> None:
        self._spool = spool
        self._handler = spool_handler(spool)
        self._folder = attempt.output / LOGS_FOLDER
        self._part = LogPart(attempt.number, node_rank, 1)
        self._part_start = self._copied = 0

    @contextmanager
    def copying(self) -> Iterator["KeptLog"]:
        ended = threading.Event()

        def copy_until_ended() -> None:
            while not ended.wait(_COPY_SECONDS):
                self._copy()
            self._copy()

        thread = threading.Thread(target=copy_until_ended, name="kept-log", daemon=True)
        logging.root.addHandler(self._handler)
        thread.start()
        try:
            yield self
        finally:
            logging.root.removeHandler(self._handler)
            self._handler.close()
            ended.set()
            thread.join(_COPY_SECONDS)  # A store that hangs must not keep the pod from reporting its outcome.

    def add(self, failure: Failure) -> None:
        """Adds the failure to the kept log, because the pod logs it only on exit, after the last copy."""
        text = f"{failure.reason}: {failure.to_error()}"
        self._handler.handle(logging.LogRecord(log.name, logging.ERROR, __file__, 0, text, None, None))

    def _copy(self) -> None:
        with self._spool.open("rb") as stream:
            stream.seek(self._part_start)
            content = stream.read()
        content = content[: content.rfind(b"\n") + 1]
        if self._part_start + len(content) == self._copied:
            return
        try:
            write_atomically(self._folder / self._part.name, content)
        except Exception as error:  # If storage stays down, the next checkpoint fails the job with a proper reason.
            log.warning("could not copy the log to the output: %s", error)
            return
        self._copied = self._part_start + len(content)
        if len(content) >= _PART_BYTES:
            self._part_start = self._copied
            self._part = self._part._replace(part=self._part.part + 1)
