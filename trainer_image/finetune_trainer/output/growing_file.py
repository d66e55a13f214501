"""A file of an output that gains lines while the run goes on, and that readers may follow."""

import shutil
import tempfile
from collections.abc import Iterable
from typing import IO

from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import make_folder, open_durably


class GrowingFile:
    def __init__(self, attempt: OutputAttempt, name: str, first_lines: Iterable[bytes]) -> None:
        """Replaces the file with `first_lines`, which may be read from the file itself."""
        self._attempt = attempt
        self._path, self._staged = attempt.output / name, attempt.staging / f"live-{name}"
        # A local file is written through this handle and never opened by name again. An attempt that has been
        # superseded therefore appends to a file that is no longer in the output, and not to its successor's.
        make_folder(self._staged.parent)
        self.stream: IO[bytes] = self._staged.open("w+b") if is_local(self._path) else tempfile.TemporaryFile()  # noqa: SIM115
        self.stream.writelines(first_lines)
        self.stream.flush()
        if is_local(self._path):
            attempt.promote(self._staged, self._path)
        self.upload()

    def add(self, lines: bytes) -> None:
        self.stream.write(lines)
        self.stream.flush()

    def upload(self) -> None:
        """Brings an object store's copy up to date, as an object cannot be appended to. A local file always is."""
        if is_local(self._path):
            return
        self.stream.seek(0)
        with open_durably(self._staged) as writer:
            shutil.copyfileobj(self.stream, writer)
        self._attempt.promote(self._staged, self._path)

    def close(self) -> None:
        self.upload()
        self.stream.close()
