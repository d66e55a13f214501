"""Finds the outputs under a folder, for `finetune ls`."""

import posixpath
from collections.abc import Iterator

from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_trainer.monitoring.report.tables import Run, summarize
from finetune_trainer.output.checkpoints.catalog import CHECKPOINTS_FOLDER
from finetune_trainer.output.contents import children, marker_of, output_items
from finetune_trainer.output.files import read_if_present
from finetune_trainer.output.foreign_files import OWN_NAMES
from finetune_trainer.output.metrics import METRICS_NAME, parse_metrics
from finetune_trainer.output.record import read_record

MAX_DEPTH = 5
"""The limit on the search depth, because a volume also holds datasets whose folders may nest very deeply."""


class ListedOutput(ApiModel):
    uri: str
    name: str | None = None
    """The job's name. The name and the steps are unknown without a readable run.json."""
    submitter: str | None = None
    resumed_by: list[str | None] | None = None
    finished: bool = False
    steps: int | None = None
    total_steps: int | None = None
    verdict: str
    size_bytes: int
    checkpoint_bytes: int


def find_outputs(folder: UPath, path: str = "", depth: int = 0) -> Iterator[ListedOutput]:
    """Yields the outputs under a folder, with relative URIs. An output may contain others, as a sweep's does."""
    try:
        found = children(folder)
    except PermissionError:
        if depth == 0:
            raise
        return  # Volumes have folders, such as lost+found, that only root may read.
    is_output = any(item.path in OWN_NAMES for item in found) and marker_of(folder) is not None
    if is_output:
        yield _described(folder, path)
    for item in found if depth < MAX_DEPTH else ():
        if item.kind == "folder" and not item.path.startswith(".") and not (is_output and item.path in OWN_NAMES):
            yield from find_outputs(folder / item.path, posixpath.join(path, item.path), depth + 1)


def _described(output: UPath, path: str) -> ListedOutput:
    items = [item for item in output_items(output) if item.path.partition("/")[0] in OWN_NAMES]
    listed = ListedOutput(
        uri=path,
        verdict="No job has begun to train here.",
        size_bytes=sum(item.size for item in items),
        checkpoint_bytes=sum(item.size for item in items if item.path.startswith(f"{CHECKPOINTS_FOLDER}/")),
    )
    try:
        record = read_record(output)
        history = parse_metrics(read_if_present(output / METRICS_NAME) or b"")
    except JobError:
        return listed.model_copy(update={"verdict": "Its run.json is damaged, or is not in this version's format."})
    except (PermissionError, ValueError) as error:
        return listed.model_copy(update={"verdict": f"It cannot be read: {error}"})
    if record is None:
        return listed
    summary = summarize(Run(record, history))
    names = ("name", "submitter", "resumed_by", "finished", "steps", "total_steps", "verdict")
    return listed.model_copy(update={name: getattr(summary, name) for name in names})
