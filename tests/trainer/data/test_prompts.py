"""Rows for a job that samples its answers: each becomes the prompt that a server would give the model."""

import csv
import io
import json

import pyarrow
import pytest
from pyarrow import parquet
from transformers import AutoTokenizer

from finetune_api.errors import JobError
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.grading.trial import try_prepared_graders
from support.commands import finetune
from support.data import DataJob, jsonl, save_model_stub, warned
from support.reinforcement import grpo_job

ASKED = [{"role": "user", "content": "Two and two?"}]
LONGER = [{"role": "system", "content": "Be brief."}, *ASKED, {"role": "assistant", "content": "5"}]
LONGER += [{"role": "user", "content": "Sure?"}]
ANSWERED = {"role": "assistant", "content": "4"}


@pytest.fixture
def job(tmp_path):
    return DataJob(tmp_path)


def grpo(training=None, **sections):
    return {"training": {"objective": "grpo"} | (training or {}), "graders": [{"builtin": "exact-match"}]} | sections


def served(job, messages):
    return AutoTokenizer.from_pretrained(job.model).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("content", "columns", "messages", "prompt", "expected"),
    [
        ([{"prompt": "Two and two?"}], None, ASKED, "Two and two?", None),
        ([{"prompt": "Two and two?", "answer": 4}], None, ASKED, "Two and two?", "4"),
        ([{"question": "Two and two?", "answer": [4, "four"]}], None, ASKED, "Two and two?", '[4, "four"]'),
        ([{"prompt": ASKED, "answer": "4"}], None, ASKED, ASKED, "4"),
        ([{"prompt": LONGER, "label": True}], None, LONGER, LONGER, None),
        ([{"prompt": "Two and two?", "completion": "4"}], None, ASKED, "Two and two?", "4"),
        ([{"problem": "Two and two?", "solution": "I add the two up.", "answer": "4"}], None, ASKED, None, "4"),
        ([{"messages": [*LONGER, ANSWERED]}], None, LONGER, LONGER, "4"),
        ([{"messages": LONGER, "answer": "4"}], None, LONGER, LONGER, "4"),
        ([{"ask": "Two and two?", "gold": 4}], {"prompt": "ask", "answer": "gold"}, ASKED, "Two and two?", "4"),
        ([{"prompt": "[1, 2]"}], None, [{"role": "user", "content": "[1, 2]"}], "[1, 2]", None),
        ([{"prompt": "Two and two?", "completion": None}], None, ASKED, "Two and two?", None),
        ([{"problem": "Two and two?", "solution": None, "answer": 4}], None, ASKED, "Two and two?", "4"),
        ([{"input": "Two and two?", "output": {"sum": 4}}], None, ASKED, "Two and two?", '{"sum": 4}'),
        ([{"prompt": ASKED, "completion": [ANSWERED]}], None, ASKED, ASKED, "4"),
        ([{"question": "Two and two?", "solution": "I add the two of them up.", "answer": 4}], None, ASKED, None, "4"),
        (table(["Prompt"], ["Two and two?"]), None, ASKED, "Two and two?", None),
        (table(["prompt", "answer"], [json.dumps(LONGER), "4"]), None, LONGER, LONGER, "4"),
    ],
)
def test_a_row_becomes_the_served_prompt(job, content, columns, messages, prompt, expected):
    name = "rows.csv" if isinstance(content, str) else "rows.jsonl"

    prepared = job.prepare(content, name, **grpo(dataset={"columns": columns}))

    (((ids, labels),),), (row,) = prepared.train, prepared.training_rows
    assert ids.tolist() == row.prompt_ids == served(job, messages)
    assert set(labels) == {IGNORED}
    assert (row.prompt, row.expected) == (prompt or "Two and two?", expected)
    assert prepared.stop_token_ids == AutoTokenizer.from_pretrained(job.model).encode("<|im_end|>")


@pytest.mark.parametrize("objective", ["grpo", "causal-lm"])
def test_a_float_in_parquet_is_an_expected_answer(job, objective):
    rows = [{"prompt": "Half of three?", "completion": "It is 1.5.", "answer": 1.5}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), job.folder / "rows.parquet")

    (row,) = job.prepare(None, "rows.parquet", **grpo({"objective": objective, "maxSteps": 0})).held_out_rows

    assert (row.expected, row.columns["answer"]) == ("1.5", 1.5)


def test_each_line_of_a_text_file_is_a_prompt(job):
    prepared = job.prepare("Why?\n\nWhy not?\n", "rows.txt", **grpo(dataset={"columns": {"prompt": "text"}}))

    assert [(row.line, row.prompt) for row in prepared.training_rows] == [(1, "Why?"), (3, "Why not?")]


@pytest.mark.parametrize("column", ["instruction", "choices"])
def test_a_part_of_the_question_that_only_a_function_gets_is_warned_of(job, column):
    (job.folder / "rewards.py").touch()
    function = {"graders": [{"function": "rewards:any"}], "code": {"uri": str(job.folder / "rewards.py")}}

    prepared = job.prepare([{"question": "Who?", column: "Say Tom or Bob."}], **grpo(**function))

    assert warned(prepared, f"the prompt does not include {column}")


def test_each_example_keeps_its_own_row_through_a_mix_bad_rows_and_holding_out(job):
    for name, count in (("a", 1300), ("b", 9)):
        rows = [
            {"prompt": f"{name} {number}?" if number != 3 else "", "answer": f"{name}{number}"}
            for number in range(count)
        ]
        (job.folder / f"{name}.jsonl").write_text(jsonl(rows))
    mix = [{"uri": str(job.folder / "a.jsonl"), "repeat": 0.5}, {"uri": str(job.folder / "b.jsonl"), "repeat": 2.5}]

    prepared = job.prepare(**grpo(dataset={"uri": None, "mix": mix, "evalFraction": 0.1, "maxBadRows": 2}))

    rows = [prepared.training_rows[index] for index in range(len(prepared.train))]
    assert [row.prompt_ids for row in rows] == [ids.tolist() for ((ids, _),) in prepared.train]
    assert all(row.prompt == f"{row.expected[0]} {row.line - 1}?" for row in [*rows, *prepared.held_out_rows])
    assert len({row.prompt for row in rows}) == len(list(prepared.training_rows)) < len(rows)
    assert not {row.prompt for row in rows} & {row.prompt for row in prepared.held_out_rows}


@pytest.mark.parametrize(
    ("rows", "sections", "message"),
    [
        ([{"prompt": [*ASKED, ANSWERED]}], {}, "its prompt ends with the assistant's turn"),
        ([{"prompt": "A?"}, {"prompt": " "}], {}, "line 2: it has no prompt to answer"),
        ([{"prompt": "A?"}, {"answer": "4"}], {}, "line 2: field prompt"),
        ([{"text": "Once upon a time"}], {}, "name them, as in {prompt: COLUMN}"),
        ([{"input_ids": [1, 2, 3]}], {}, "name them, as in {prompt: COLUMN}"),
        ([{"text": "Once"}], {"dataset": {"columns": {"text": "text"}}}, "this job needs prompts"),
        ([{"prompt": "A?", "context": "The passage that it is about."}], {}, "ignore: [context]"),
        ([{"prompt": "A?"}, {"prompt": "long " * 40}], {"training": {"maxLength": 30}}, "ignore: [longRows]"),
        ([{"prompt": "A?"}] * 20 + [{"prompt": "long " * 200}], {}, "line 21: the row is longer than the model's"),
    ],
)
def test_a_row_that_is_no_whole_prompt_is_refused(job, rows, sections, message):
    save_model_stub(job.model, max_position_embeddings=128)

    assert message in job.refusal(rows, **grpo(**sections)).message


def test_a_built_in_grader_needs_an_answer_in_every_training_row(job):
    assignment = job.assignment([{"prompt": "A?", "answer": "1"}, {"prompt": "B?"}], **grpo())
    job.prepare(**grpo())

    with pytest.raises(JobError, match=r"cannot grade 1 of the 2 training rows, such as rows\.jsonl, line 2"):
        try_prepared_graders(assignment)


def test_a_changed_answer_changes_the_runs_identity(job):
    first, second = (job.prepare([{"prompt": "A?", "answer": answer}], **grpo()) for answer in "12")

    assert first.data_hash == second.data_hash
    assert first.graded_rows_hash != second.graded_rows_hash


def test_check_shows_the_prompts_and_tries_the_reward_on_them(tmp_path):
    manifest = grpo_job(tmp_path).manifest
    code, out, _ = finetune("check", "-f", manifest)
    (tmp_path / "rewards.py").write_text("def by_ids(completions, missing, **_): ...")

    assert (code, "Example 1, a prompt:" in out, " in prompts" in out) == (0, True, True)
    assert "missing" in finetune("check", "-f", manifest).err
