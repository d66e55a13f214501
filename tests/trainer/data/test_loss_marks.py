"""What a row marks as not to be trained, or rates as bad, carries no loss."""

import re

import pytest
import yaml

from support.data import chat, marked, trained, warned

WRONG, RIGHT = "It opens at 5.", " Sorry, at 6."
MARKS = [{"train": False}, {"weight": 0}, {"loss": False}, {"trainable": "false"}, {"loss_mask": 0}, {"mask": True}]


def answering(content, **fields):
    return chat("user: When?", {"role": "assistant", "content": content, **fields})


@pytest.mark.parametrize("mark", MARKS)
def test_a_mark_works_on_a_part(job, mark):
    prepared = job.prepare([answering([{"type": "text", "text": WRONG} | mark, {"type": "text", "text": RIGHT}])])

    assert marked(prepared)[0].endswith(f"assistant\n{WRONG}«{RIGHT}<|im_end|>»\n")
    assert prepared.facts.data.warnings == []


@pytest.mark.parametrize("mark", MARKS)
def test_a_mark_works_on_a_message(job, mark):
    row = chat("user: When?", {"role": "assistant", "content": WRONG} | mark, "user: Sure?", "assistant: At 6.")

    assert trained(job.prepare([row])) == ["At 6.<|im_end|>"]


def test_an_untrained_part_in_the_middle_is_found_though_its_text_occurs_twice(job):
    parts = [{"text": "no,"}, {"text": " no,", "train": False}, {"text": " yes"}]

    assert marked(job.prepare([answering(parts)]))[0].endswith("assistant\n«no,» no,« yes<|im_end|>»\n")


def test_ranges_of_characters_include_their_end(job):
    ranges = [
        {"begin_offset": 0, "end_offset": len(WRONG) - 1, "train": False},
        {"begin_offset": len(WRONG), "end_offset": len(WRONG + RIGHT) - 1, "train": True},
    ]

    assert trained(job.prepare([answering(WRONG + RIGHT, train_detail=ranges)])) == [f"{RIGHT}<|im_end|>"]


def test_a_range_outside_the_text_is_a_bad_row(job):
    error = job.refusal([answering("B", train_detail=[{"begin_offset": 5, "end_offset": 9, "train": True}])])

    assert "train_detail[0] needs train, and begin_offset and end_offset within the 1 characters" in error.message


def test_a_mark_that_is_not_understood_is_refused(job):
    assert warned(job.prepare_without(["loss_scale"], [answering("B", loss_scale=0.5)]), "not applied: loss_scale")


def advised_columns(error):
    return yaml.safe_load(re.search(r"spec\.dataset\.columns to (\{.*?\})", error.message)[1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", [{"prompt": "A", "completion": "B", "label": label} for label in (1, 0)]),
        ("rows.jsonl", [chat("user: A", "assistant: B", label=label) for label in (True, False)]),
        ("rows.csv", "prompt,completion,label\nA,B,TRUE\nA,B,FALSE\n"),
        ("rows.csv", "question,answer,Label\nA,B,1.0\nA,B,0.0\n"),
    ],
)
def test_rated_rows_are_refused_unless_the_user_names_the_columns(job, name, content):
    error = job.refusal(content, name)
    prepared = job.prepare(content, name, dataset={"columns": advised_columns(error)})

    assert "preference labels" in error.message
    assert trained(prepared) == ["B<|im_end|>"] * 2
    assert warned(prepared, "every row is trained, whatever its")


def test_a_rating_that_can_mean_nothing_else_takes_more_than_naming_the_columns(job):
    rows = [{"instruction": "A", "output": "B", "kto_tag": label} for label in ("true", "false")]
    dataset = {"columns": {"prompt": "instruction", "completion": "output"}}

    assert "preference labels" in job.refusal(rows).message
    assert len(job.prepare_without(["kto_tag"], rows, dataset=dataset).train) == 2


def test_a_rating_far_down_the_file_is_refused_too(job):
    rows = [{"prompt": "A", "completion": "B"}] * 600 + [{"prompt": "A", "completion": "B", "label": 0}]

    assert "line 601: these are preference labels" in job.refusal(rows, dataset={"maxBadRows": 9}).message


QUESTION, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "When?"), ("assistant", "Good"), ("assistant", "Bad"))
)


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": [QUESTION]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"prompt": "When?", "chosen": "Good", "rejected": "Bad"},
        {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "When?", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
        {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
        {
            "conversations": [{"from": "human", "value": "When?"}],
            "chosen": {"from": "gpt", "value": "Good"},
            "rejected": {"from": "gpt", "value": "Bad"},
        },
        {"messages": [QUESTION, GOOD], "rejected_response": "Bad"},
    ],
)
def test_the_advice_for_pairs_trains_the_better_answer_after_its_question(job, row):
    prepared = job.prepare([row], dataset={"columns": advised_columns(job.refusal([row]))})

    assert marked(prepared) == ["<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n«Good<|im_end|>»\n"]
