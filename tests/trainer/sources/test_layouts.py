"""Cards, splits and stored datasets give the rows that the `datasets` library gives, and held-out files stay out."""

import re

import datasets
import pytest
import yaml

from support.data import trained, warned

END = "<|im_end|>"


def rows(*answers):
    return [{"prompt": "Q", "completion": answer} for answer in answers]


def write(job, files):
    for name, answers in files.items():
        job.assignment(rows(*answers), f"set/{name}")


def answers(job, **dataset):
    return [text.removesuffix(END) for text in trained(job.prepare(name="set", dataset=dataset))]


HELD_OUT_NAMES = [
    "validation",
    "valid",
    "val_set",
    "dev",
    "Test",
    "myTestData",
    "eval-1",
    "holdout",
    "held_out",
    "test/0",
]


@pytest.mark.parametrize("held_out", HELD_OUT_NAMES)
@pytest.mark.parametrize("train", ["training", "tickets"])
def test_a_held_out_file_is_never_trained_unasked_and_the_advice_works(job, train, held_out):
    write(job, {f"{train}.jsonl": "ab", f"{held_out}.jsonl": "c"})
    advice = job.refusal(name="set").message
    split, uri = re.search(r"with split: (\w+), or as in (\S+)", advice).groups()

    assert answers(job, split=split) == answers(job, uri=uri) == ["a", "b"]


@pytest.mark.parametrize("names", [("contest", "latest"), ("devices", "values"), ("blood_test_1", "blood_test_2")])
def test_names_that_only_resemble_a_split_are_trained(job, names):
    write(job, {f"{name}.jsonl": answer for name, answer in zip(names, "ab", strict=True)})

    assert answers(job) == ["a", "b"]


def test_a_glob_that_matches_a_held_out_file_trains_it_with_a_warning(job):
    write(job, {"train.jsonl": "a", "test.jsonl": "b"})

    assert warned(job.prepare(name="set/*.jsonl"), "test.jsonl is named like held-out data")


def test_one_folder_serves_as_uri_and_as_eval_uri(job):
    write(job, {"train.jsonl": "abc", "validation.jsonl": "d"})
    prepared = job.prepare(name="set", dataset={"evalUri": "pvc://data/set"})

    assert (len(prepared.train), len(prepared.eval)) == (3, 1)


@pytest.fixture
def carded(job):
    """A dataset whose default config is the union of the other two."""
    write(job, {"all/a.jsonl": "ab", "all/b.jsonl": "z", "north/a.jsonl": "a", "south/a.jsonl": "b"})
    both = [{"split": "train", "path": "all/a*"}, {"split": "extra", "path": "all/b*"}]
    configs = [{"config_name": "all", "data_files": both, "default": True}]
    configs += [{"config_name": "north", "data_dir": "north"}, {"config_name": "south", "data_files": "south/*"}]

    def write_card(**changes):
        header = yaml.safe_dump({"configs": [configs[0] | changes, *configs[1:]]})
        (job.folder / "set/README.md").write_text(f"---\n{header}---\n# Rows\n")

    write_card()
    return write_card


@pytest.mark.parametrize("choice", [{}, {"subset": "north"}, {"subset": "south"}, {"split": "extra"}])
def test_a_card_means_what_it_means_to_the_library(job, carded, choice):
    stock = datasets.load_dataset(
        str(job.folder / "set"), choice.get("subset"), split=choice.get("split", "train"), streaming=True
    )

    assert answers(job, **choice) == [row["completion"] for row in stock]


def test_a_missing_subset_or_split_lists_those_that_there_are(job, carded):
    assert job.refusal(name="set", dataset={"subset": "west"}).message.endswith("choose one of all, north, south")
    assert job.refusal(name="set", dataset={"split": "dev"}).message.endswith("it has train, extra")
    carded(default=False)
    assert job.refusal(name="set").field == "spec.dataset.subset"


def test_a_card_cannot_name_files_outside_its_folder(job, carded):
    job.assignment(rows("private"), "other.jsonl")
    carded(data_files="../other.jsonl")

    assert "outside the dataset's folder" in job.refusal(name="set").message


def test_overlapping_subsets_without_a_card_are_refused(job):
    write(job, {"all/a.jsonl": "ab", "north/a.jsonl": "a", "south/a.jsonl": "b"})

    assert "would be trained twice" in job.refusal(name="set").message
    assert answers(job, subset="all") == ["a", "b"]


def test_a_saved_dataset_is_read_in_order_without_the_caches_beside_it(job):
    datasets.Dataset.from_list(rows(*"abc")).save_to_disk(job.folder / "set", num_shards=2)
    datasets.load_from_disk(job.folder / "set").map(lambda row: {"completion": "cached"})

    assert list((job.folder / "set").glob("cache-*.arrow"))
    assert answers(job) == ["a", "b", "c"]


def test_a_saved_dictionary_gives_its_train_split(job):
    splits = {"train": "ab", "other": "c"}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows(*texts)) for name, texts in splits.items()})
    saved.save_to_disk(job.folder / "set")

    assert (answers(job), answers(job, split="other")) == (["a", "b"], ["c"])


LABELLED = [{"text": "Lost card", "label": 1}, {"text": "New loan", "label": 0}]
FEATURES = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["loan", "card"])})
AS_ANSWER = {"prompt": "text", "completion": "label"}


@pytest.mark.parametrize("form", ["saved", "parquet", "card"])
def test_a_class_label_trains_its_name(job, form):
    dataset, folder = datasets.Dataset.from_list(LABELLED, FEATURES), job.folder / "set"
    if form == "saved":
        dataset.save_to_disk(folder)
    elif form == "parquet":
        dataset.to_parquet(folder / "train.parquet")
    else:
        job.assignment(LABELLED, "set/train.jsonl")
        feature = {"name": "label", "dtype": {"class_label": {"names": {"0": "loan", "1": "card"}}}}
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'dataset_info': {'features': [feature]}})}---\n")

    assert answers(job, columns=AS_ANSWER) == ["card", "loan"]


def test_what_a_job_wrote_inside_the_datasets_folder_is_not_data(job):
    write(
        job,
        {"rows.jsonl": "a", "own/checkpoints/step-1/manifest.json": "x", "old/run.json": "y", "old/metrics.jsonl": "z"},
    )
    prepared = job.prepare(name="set", output={"uri": "pvc://data/set/own"})

    assert (trained(prepared), prepared.facts.data.warnings) == ([f"a{END}"], [])
