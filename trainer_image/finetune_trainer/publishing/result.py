"""Chooses the files of an output that are published, and refuses a result that must not be.

Only files that run.json lists as exported are sent, and only from one folder. The rest of an output quotes the
training rows: run.json itself, the report, the predictions, the samples and the logs.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.verdict import held_out_verdict, is_worse
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.storage.entries import content_key, sha256_of
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.links import link_leading_out
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG
from finetune_trainer.output.export.folder import CARD
from finetune_trainer.output.files import Digest
from finetune_trainer.output.own_copies import copy_name
from finetune_trainer.output.record import RECORD_NAME, RunRecord, read_record

PUBLISH_FIELD = "spec.output.publish"
OUTPUT_FIELD = "spec.output.uri"
_CHUNK_BYTES = 2**20
_READ_AHEAD_BYTES = 16 * 2**20


@dataclass(frozen=True)
class ResultFile:
    name: str
    """Its path inside the model's folder."""
    path: UPath
    digest: Digest

    def open(self) -> IO[bytes]:
        stream: IO[bytes] = self.path.fs.open(self.path.path, "rb", block_size=_READ_AHEAD_BYTES)
        return stream

    def chunks(self) -> Iterator[bytes]:
        """Yields the content, and then raises if it was not what the export check saw."""
        found = hashlib.sha256()
        with named_storage_errors(OUTPUT_FIELD), self.open() as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                found.update(chunk)
                report_alive()
                yield chunk
        if found.hexdigest() != self.digest.sha256:
            raise self.changed()

    def changed(self) -> JobError:
        problem = f"{self.path} is missing or has changed since it was exported and checked"
        return _refusal(f"{problem}; restore it, or run the job again, which exports it from the last checkpoint")


@dataclass(frozen=True)
class Result:
    record: RunRecord
    files: list[ResultFile]


def exported_files(record: RunRecord) -> tuple[str, dict[str, Digest]]:
    """Returns the folder to publish and its files. That is merged/ if there is one, since it serves without a base."""
    export = record.export or {}
    folder = "merged" if any(path.startswith("merged/") for path in export) else "model"
    paths = sorted(path for path in export if path.startswith(f"{folder}/"))
    return folder, {path.removeprefix(f"{folder}/"): export[path] for path in paths}


def result_key(record: RunRecord) -> str:
    """Returns a hash that identifies the run's published files."""
    return content_key({name: digest.sha256 for name, digest in exported_files(record)[1].items()})


def open_result(output: UPath, *, if_worse: bool) -> Result:
    record = read_record(output)
    if record is None:
        raise _refusal(f"{output} holds no {RECORD_NAME}; name the output folder of a finished job")
    if record.total_steps == 0:
        raise _refusal(f"{output} holds only an evaluation, which has no model; name the output of a job that trained")
    folder, digests = exported_files(record)
    if not digests:
        raise _refusal(f"the run in {output} has not finished; let it finish, or end it now with spec.stop")
    progress = record.final and record.final.progress
    if progress and is_worse(progress) and not if_worse:
        fix = "To publish it all the same, set spec.output.publishIfWorse or pass --if-worse"
        raise JobError(Reason.WORSE_THAN_BASE, f"{held_out_verdict(progress, record.facts)} {fix}", PUBLISH_FIELD)
    tops = {name.partition("/")[0] for name in digests}
    if link := link_leading_out(output, [folder]) or link_leading_out(output / folder, tops):
        raise _refusal(f"{link!r} is a link that leads out of {output / folder}; replace it with a copy of its target")
    files = [_checked(ResultFile(name, output / folder / name, digest)) for name, digest in digests.items()]
    if config := next((file for file in files if file.name == ADAPTER_CONFIG), None):
        base = json.loads(b"".join(config.chunks())).get("base_model_name_or_path") or ""
        if problem := unreachable_base(base, in_cluster=bool(record.plan.get("image"))):
            raise _refusal(problem)
    return Result(record, files)


def unreachable_base(base: str, *, in_cluster: bool) -> str | None:
    """Returns why those who fetch an adapter could not find its base, with the fix, or None if they could."""
    if copy_name(base):
        place = "a copy inside an output, which has no address of its own"
    elif in_cluster and PurePosixPath(base).is_absolute():
        place = "a path that only the job's pods have"
    else:
        return None
    fix = "set spec.output.merged to publish a whole model (on a finished output, such a job only exports)"
    return f"the adapter's base, {base!r:.300}, is {place}; {fix}"


def _checked(file: ResultFile) -> ResultFile:
    if not file.path.is_file():
        raise file.changed()
    size = file.path.stat().st_size
    if file.name == CARD:  # It is the one exported file that its owner may edit.
        return ResultFile(CARD, file.path, Digest(size=size, sha256=sha256_of(file.path)))
    if size != file.digest.size:
        raise file.changed()
    return file


def conflict(target: str, holds: str) -> JobError:
    fix = "choose another address, or replace it: set spec.output.overwritePublished or pass --overwrite"
    return JobError(Reason.PUBLISH_CONFLICT, f"{target} already holds {holds}; {fix}", PUBLISH_FIELD)


def _refusal(message: str) -> JobError:
    return JobError(Reason.PUBLISH_FAILED, message, PUBLISH_FIELD)
