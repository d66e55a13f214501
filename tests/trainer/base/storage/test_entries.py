"""Cache entries appear whole and are built once."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.entries import ensure_entry
from finetune_trainer.base.storage.failures import named_storage_errors
from support.data import pairs


def test_builders_that_race_build_once_and_nobody_sees_a_part(tmp_path):
    entry = UPath(tmp_path / "entry")
    visible_while_building = []

    def build(folder):
        (folder / "file").write_text("whole")
        visible_while_building.append(entry.exists())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ensure_entry(entry, build), range(4)))

    assert visible_while_building == [False]
    assert (entry / "file").read_text() == "whole"


def test_what_a_killed_builder_left_is_removed(tmp_path):
    (tmp_path / ".entry.0badf00d.partial").mkdir()
    ensure_entry(UPath(tmp_path / "entry"), lambda _: None)

    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["entry"]


def test_an_output_that_is_a_file_is_not_writable(job):
    error = job.refusal(pairs(1), output={"uri": "pvc://data/rows.jsonl"})

    assert (error.reason, error.field) == (Reason.OUTPUT_NOT_WRITABLE, "spec.output.uri")


@pytest.mark.parametrize(
    ("code", "reason"), [(errno.ENOSPC, Reason.DISK_FULL), (errno.EROFS, Reason.OUTPUT_NOT_WRITABLE)]
)
def test_disk_errors_have_names(code, reason):
    with pytest.raises(JobError) as raised, named_storage_errors("spec.output.uri", writing=True):
        raise OSError(code, "cannot write")

    assert raised.value.reason == reason
