"""Slices in dataset.split, compared with the rows that the datasets library loads."""

import pytest
from datasets.data_files import DataFilesDict
from datasets.packaged_modules.json.json import Json

from finetune_api.reasons import Reason
from support.data import jsonl, pairs, trained

ROWS = pairs(137)
FILES = {"train-0.jsonl": ROWS[:50], "train-1.jsonl": ROWS[50:125], "test.jsonl": ROWS[125:]}
CARD = (
    "---\nconfigs:\n- config_name: default\n  data_files:\n"
    "  - {split: train, path: train-*}\n  - {split: test, path: test.jsonl}\n---\n"
)
SPLITS = (
    *("train[:20%]", "train[10:20]", "train[-10%:]", "train[:10%]+train[-5%:]", "train+test", "train[2%:6%]"),
    *("train[45:55]", "train[120:900]", "train[:-120]", "train[60:70]+test[:50%]+train[55:65]"),
    *("train[10%:90%](pct1_dropremainder)", "test+train[1_0:1_2]"),
)


@pytest.fixture
def folder(job):
    (job.folder / "data").mkdir()
    for name, rows in FILES.items():
        (job.folder / "data" / name).write_text(jsonl(rows))
    return job.folder / "data"


def loaded(folder, split=None):
    files = {"train": str(folder / "train-*"), "test": str(folder / "test.jsonl")}
    builder = Json(
        data_files=DataFilesDict.from_patterns({name: [own] for name, own in files.items()}),
        cache_dir=str(folder.parent / "cache"),
    )  # load_dataset would also report the download to a server.
    builder.download_and_prepare()
    return builder.as_dataset(split)


def answers(rows):
    return [f"{row['completion']}<|im_end|>" for row in rows]


def test_each_slice_has_the_rows_that_datasets_loads(job, folder):
    for split in SPLITS:
        assert trained(job.prepare(name="data", dataset={"split": split})) == answers(loaded(folder, split)), split


@pytest.mark.parametrize("layout", ["card", "save_to_disk", "hub", "glob"])
def test_every_layout_can_be_sliced(job, folder, hub, layout):
    split, uri = "test[-25%:]+train[38%:42%]", str(folder)
    expected = answers(loaded(folder, split))
    if layout == "save_to_disk":
        loaded(folder).save_to_disk(uri := str(job.folder / "saved"), num_shards={"train": 3, "test": 1})
    elif layout == "glob":
        uri += "/*.jsonl"
    else:
        (folder / "README.md").write_text(CARD)
    if layout == "hub":
        hub.push("datasets/a/b", {file.name: file.read_bytes() for file in folder.iterdir()})
        uri = "hf://datasets/a/b"

    assert trained(job.prepare(dataset={"uri": uri, "split": split})) == expected


def test_a_slice_moves_when_a_file_outside_it_grows(job, folder):
    job.prepare(name="data", dataset={"split": "train[:20%]"})
    (folder / "train-1.jsonl").write_text(jsonl(ROWS[50:]))

    assert trained(job.prepare(name="data", dataset={"split": "train[:20%]"})) == answers(loaded(folder, "train[:20%]"))


def test_a_slice_from_the_start_downloads_only_its_own_files(job, hub):
    hub.push("datasets/a/b", {name: jsonl(rows).encode() for name, rows in FILES.items()})
    job.prepare(dataset={"uri": "hf://datasets/a/b", "split": "train[:50]"})

    assert hub.downloads == ["train-0.jsonl"]


def test_max_rows_applies_after_the_slice_of_each_source(job):
    job.assignment(ROWS)
    uri = str(job.folder / "rows.jsonl")
    mix = [{"uri": uri, "maxRows": 3}, {"uri": uri, "split": "train[100:]", "maxRows": 2}]
    prepared = job.prepare(dataset={"uri": None, "mix": mix, "split": "train[20:22]+train[5:9]+train[:1]"})

    assert trained(prepared) == answers(ROWS[index] for index in (20, 21, 5, 100, 101))


def test_held_out_rows_keep_their_file_and_line(job):
    dataset = {"split": "train[90:110]+train[10:30]", "evalFraction": 0.5}
    prepared = job.prepare(ROWS, dataset=dataset, graders=[{"builtin": "exact-match"}])

    assert len(prepared.held_out_rows) == 20
    assert {row.line > 90 for row in prepared.held_out_rows} == {False, True}
    for row in prepared.held_out_rows:
        assert row.expected == ROWS[row.line - 1]["completion"]
        assert prepared.eval.place_of(row.example) == ("rows.jsonl", row.line)


def test_only_a_bad_row_inside_the_slice_is_refused(job):
    content = jsonl(ROWS[:5]) + "{oops}\n" + jsonl(ROWS[5:9])

    assert trained(job.prepare(content, dataset={"split": "train[6:]"})) == answers(ROWS[5:9])
    assert "rows.jsonl, line 6" in job.refusal(dataset={"split": "train[3:]"}).message


@pytest.mark.parametrize(
    ("split", "reason", "words"),
    [
        ("train[:1%]", Reason.DATASET_INVALID, "selects no rows, as the split has 10"),
        ("train[:2]+train[10:]", Reason.DATASET_INVALID, "train[10:] selects no rows, as the split has 10"),
        ("train[5:2]", Reason.DATASET_INVALID, "does not end after its start"),
        ("train+test", Reason.DATASET_INVALID, "has no split test"),
        ("train[:50%](pct1_dropremainder)", Reason.INVALID_SPEC, "less than 100"),
        ("train[:5](closest)", Reason.INVALID_SPEC, "only to percentages"),
        *(
            (text, Reason.INVALID_SPEC, "is not a valid slice")
            for text in ("train[:0.5%]", "train[:200%]", "train[3]", "train+", "train[:5", "[:5]", "train[_:]")
        ),
    ],
)
def test_an_empty_or_malformed_slice_is_refused(job, split, reason, words):
    error = job.refusal(ROWS[:10], dataset={"split": split})

    assert (error.reason, error.field) == (reason, "spec.dataset.split")
    assert words in error.message


def test_a_document_has_no_rows_to_slice(job):
    assert "no rows to slice" in job.refusal("One\nTwo\n", "book.txt", dataset={"split": "train[:80%]"}).message
