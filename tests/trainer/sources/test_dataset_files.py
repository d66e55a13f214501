"""Which files an address stands for."""

import gzip

import pytest

from finetune_api.reasons import Reason
from finetune_trainer.data.dataset import find_dataset
from finetune_trainer.objectives.causal_lm import CausalLmEncoder
from support.data import jsonl, pairs

NAMES = ["b.jsonl", "a.csv", "more/c.jsonl.gz", "odd[1].jsonl", "README.md", ".hidden.jsonl", "_SUCCESS", "cat.png"]


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found(job, uri, **fields):
    assignment = job.assignment(dataset={"uri": uri}).model_copy(update=fields)
    (source,) = find_dataset(assignment, CausalLmEncoder).train
    return [file.name for file in source.files]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("set", ["a.csv", "b.jsonl", "more/c.jsonl.gz", "odd[1].jsonl"]),
        ("set/*.jsonl", ["b.jsonl", "odd[1].jsonl"]),
        ("set/**/*.gz", ["more/c.jsonl.gz"]),
        ("s?t/more/*", ["set/more/c.jsonl.gz"]),
        ("set/odd[1].jsonl", ["odd[1].jsonl"]),
        ("set/README.md", ["README.md"]),
    ],
)
def test_a_file_folder_or_glob_gives_the_data_files_in_order(job, path, expected):
    write(job.folder / "set", NAMES)

    assert found(job, f"pvc://data/{path}") == expected


def test_data_that_is_named_like_paperwork_is_read(job):
    write(job.folder / "set", ["state.csv", "state.json", "notice.jsonl", "NOTICE", "license.parquet", "LICENSE.txt"])

    assert found(job, "pvc://data/set") == ["license.parquet", "notice.jsonl", "state.csv"]


def test_files_of_several_formats_are_read_as_one_dataset(job):
    job.assignment("prompt,completion\nA,B\n", "set/a.csv")
    job.assignment(gzip.compress(jsonl(pairs(2)).encode()), "set/b.jsonl.gz")
    job.assignment(b"", "set/c.jsonl.7z")
    facts = job.prepare(name="set").facts.data

    assert (facts.rows, facts.warnings) == (3, ["files of unknown format are not read: 1, such as c.jsonl.7z"])


def test_linked_files_and_folders_are_read(job):
    write(job.folder, ["elsewhere/a.jsonl", "set/c.jsonl"])
    (job.folder / "set/b.jsonl").symlink_to("../elsewhere/a.jsonl")
    (job.folder / "set/shards").symlink_to("../elsewhere")

    assert found(job, "pvc://data/set") == ["b.jsonl", "c.jsonl", "shards/a.jsonl"]


def test_a_config_map_is_read_once_through_its_links(job):
    job.assignment(pairs(2), "map/..2026_01_01/rows.jsonl")
    (job.folder / "map/..data").symlink_to("..2026_01_01")
    (job.folder / "map/rows.jsonl").symlink_to("..data/rows.jsonl")

    for uri in ("configmap://rows/rows.jsonl", "configmap://rows"):
        assert found(job, uri, config_maps={"rows": str(job.folder / "map")}) == ["rows.jsonl"]


def test_a_folder_with_a_test_split_is_not_trained_on_whole(job):
    write(job.folder / "set", ["data/train-00000.parquet", "data/test-00000.parquet"])

    assert job.refusal(dataset={"uri": "pvc://data/set"}).message.endswith("as in pvc://data/set/data/train*")


@pytest.mark.parametrize("path", ["absent.jsonl", "absent/*.jsonl", "*.parquet"])
def test_a_missing_dataset_is_named(job, path):
    error = job.refusal(dataset={"uri": f"pvc://data/{path}"})

    assert (error.reason, error.field, path in error.message) == (Reason.DATASET_NOT_FOUND, "spec.dataset.uri", True)


def test_a_claim_that_is_not_mounted_names_the_option(job):
    assert "--mount other=FOLDER" in job.refusal(dataset={"uri": "pvc://other/rows.jsonl"}).message
