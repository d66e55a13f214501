"""`maxRows`, `system` and `mix`."""

from collections import Counter

import pytest
from pydantic import ValidationError

from support.data import chat, marked, pairs, trained, warned


def answers(name, count):
    return [{"prompt": "Q", "completion": f"{name}{number}"} for number in range(count)]


@pytest.fixture
def mixed(job):
    """Prepares a mix of a.jsonl and b.jsonl, which have 20 and 40 rows."""
    job.assignment(answers("a", 20), "a.jsonl")
    job.assignment(answers("b", 40), "b.jsonl")

    def prepare(a, b, seed=0, **dataset):
        mix = [{"uri": "pvc://data/a.jsonl"} | a, {"uri": "pvc://data/b.jsonl"} | b]
        return job.prepare(dataset={"uri": None, "mix": mix} | dataset, training={"seed": seed})

    return prepare


def times_trained(prepared, name):
    return sorted(count for text, count in Counter(trained(prepared)).items() if text.startswith(name))


def test_whole_repeats_are_copies_and_a_fraction_is_a_share_of_the_rows(mixed):
    prepared = mixed({"repeat": 2.5}, {"repeat": 0.25})

    assert times_trained(prepared, "a") == [2] * 10 + [3] * 10
    assert times_trained(prepared, "b") == [1] * 10
    assert (prepared.facts.data.rows, prepared.facts.data.examples) == (60, 60)


def test_the_share_depends_on_the_seed_and_not_on_the_other_sources(mixed):
    def share(a, seed):
        return [text for text in trained(mixed(a, {"repeat": 0.25}, seed)) if text.startswith("b")]

    assert share({}, seed=1) == share({"repeat": 0.5}, seed=1) != share({}, seed=2)


def test_rows_are_held_out_before_they_are_repeated(mixed):
    prepared = mixed({"repeat": 3}, {}, evalFraction=0.2)
    held_out = marked(prepared, prepared.eval)

    assert len(set(held_out)) == len(held_out) == 12
    assert not set(held_out) & set(marked(prepared))
    assert set(times_trained(prepared, "a")) == {3}


def test_a_source_takes_the_datasets_value_unless_it_has_its_own(mixed):
    prepared = mixed({"system": "Own", "maxRows": 1}, {}, system="Shared", maxRows=2)

    assert [text.split("<|im_end|>")[0].split()[-1] for text in marked(prepared)] == ["Own", "Shared", "Shared"]
    assert trained(prepared) == ["a0<|im_end|>", "b0<|im_end|>", "b1<|im_end|>"]


def test_each_source_has_its_own_columns_and_an_error_names_the_source(job):
    job.assignment("ask,reply\nA,B\n", "a.csv")
    job.assignment([{"text": "C D"}], "b.jsonl")
    table, text = {"uri": "pvc://data/a.csv"}, {"uri": "pvc://data/b.jsonl"}
    columns = {"columns": {"prompt": "ask", "completion": "reply"}}

    assert job.refusal(dataset={"uri": None, "mix": [text, table]}).field == "spec.dataset.mix[1].columns"
    prepared = job.prepare(dataset={"uri": None, "mix": [text, table | columns]})
    assert trained(prepared) == ["C D<|im_end|>", "B<|im_end|>"]


@pytest.mark.parametrize("dataset", [{"uri": None}, {"mix": [{"uri": "a.jsonl"}]}])
def test_a_dataset_has_a_uri_or_a_mix(job, dataset):
    with pytest.raises(ValidationError, match="set either uri or mix"):
        job.assignment(dataset=dataset)


def test_max_rows_takes_the_first_across_files_and_never_reads_the_rest(job):
    job.assignment(answers("a", 2), "set/1.jsonl")
    job.assignment([*answers("b", 1), {}], "set/2.jsonl")
    job.assignment(b"\xff\xfe broken", "set/3.jsonl")

    assert trained(job.prepare(name="set", dataset={"maxRows": 3})) == ["a0<|im_end|>", "a1<|im_end|>", "b0<|im_end|>"]


def test_the_system_prompt_goes_only_to_chats_that_have_none(job):
    rows = [
        chat("user: A", "assistant: B"),
        chat("system: Own", "user: A", "assistant: B"),
        chat("user: A", "assistant: B", system="Column"),
    ]
    prepared = job.prepare(rows, dataset={"system": "Given {{ 1 }}"})

    expected = [f"<|im_start|>system\n{text}" for text in ("Given {{ 1 }}", "Own", "Column")]
    assert [text.split("<|im_end|>")[0] for text in marked(prepared)] == expected


def test_held_out_rows_get_the_system_prompt_but_not_the_row_limit(job):
    job.assignment(pairs(3), "eval.jsonl")
    prepared = job.prepare(answers("a", 4), dataset={"system": "S", "maxRows": 1, "evalUri": "pvc://data/eval.jsonl"})

    assert [text[:20] for text in marked(prepared, prepared.eval)] == ["<|im_start|>system\nS"] * 3


def test_a_system_prompt_that_no_row_can_use_is_reported(job):
    assert warned(job.prepare([{"text": "A B"}], dataset={"system": "S"}), "system prompt is not used")
