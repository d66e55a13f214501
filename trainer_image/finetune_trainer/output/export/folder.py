"""Stages and publishes an exported folder. It cannot be loaded until it is complete, and no user's file is lost."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.paths import confined
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import (
    Digest,
    HashingWriter,
    list_names,
    make_folder,
    matches_digest,
    open_durably,
)
from finetune_trainer.output.record import read_record

CARD = "README.md"
_CONFIG_FILES = ("config.json", "adapter_config.json")
"""The files without which no library loads a folder. They are therefore deleted first and published last."""


class ExportFiles:
    """A folder that is being written, and the digest of each file so far."""

    def __init__(self, staged: UPath) -> None:
        self.staged = staged
        self.files: dict[str, Digest] = {}

    @contextmanager
    def open(self, name: str) -> Iterator[HashingWriter]:
        with open_durably(self.staged / confined(name)) as writer:
            yield writer
        self.files[name] = writer.digest()

    def write(self, name: str, content: bytes) -> None:
        with self.open(name) as writer:
            writer.write(content)


class ExportFolder(ExportFiles):
    """Rank 0 fills it in the attempt's staging folder."""

    def __init__(self, attempt: OutputAttempt, name: str, step: int) -> None:
        super().__init__(attempt.staging / name)
        self.name = name
        self._step = step
        self._attempt = attempt

    def publish(self, path: str, earlier_export: Mapping[str, Digest]) -> dict[str, Digest]:
        """Moves the folder to `path` in the output. Returns each file's digest, by its path there."""
        self._refuse_another_step()
        target = self._attempt.output / path
        if is_local(target) and not list_names(target):
            make_folder(target.parent)
            self._attempt.promote(self.staged, target)
        else:
            self._publish_each_file(path, earlier_export)
        return {f"{path}/{name}": digest for name, digest in sorted(self.files.items())}

    def _refuse_another_step(self) -> None:
        """Refuses to replace a finished export with another step.

        It reads run.json itself, so that a mistake in a caller cannot destroy that export.
        """
        record = read_record(self._attempt.output)
        if record and record.export is not None and record.exported_step != self._step:
            problem = f"the output is finished with step {record.exported_step}, so step {self._step} is not exported"
            raise JobError(Reason.OUTPUT_CONFLICT, f"{problem}; to train again, change output.uri", "spec.output.uri")

    def _publish_each_file(self, path: str, earlier_export: Mapping[str, Digest]) -> None:
        target = self._attempt.output / path
        prefix = f"{path}/"
        earlier = {
            name.removeprefix(prefix): earlier_export[name] for name in earlier_export if name.startswith(prefix)
        }
        to_publish = set(self.files)
        for name in sorted({*self.files, *earlier}, key=lambda name: name not in _CONFIG_FILES):
            file = target / name
            if not file.exists():
                continue
            if any(matches_digest(file, ours[name]) for ours in (earlier, self.files) if name in ours):
                self._attempt.ensure_current()
                file.unlink()
            elif name == CARD:
                to_publish.discard(name)  # The user may have edited the model card, so it is kept.
            else:
                self._attempt.back_up(prefix + name)
        for name in sorted(to_publish, key=lambda name: name in _CONFIG_FILES):
            make_folder((target / name).parent)
            self._attempt.promote(self.staged / name, target / name)
