"""The held-out rows of a job with graders: each prompt is what stock would serve, with its answer and its columns."""

import pytest
from transformers import AutoTokenizer

from support.chat_templates import STYLES
from support.data import DataJob, chat, marked, pairs

EXACT = [{"builtin": "exact-match"}]
FUNCTION = {"graders": [{"function": "rewards:score"}], "code": {"uri": "pvc://data/rewards.py"}}


def evaluation(training=None, **sections):
    """The sections of a job that grades all of its rows."""
    return {"graders": EXACT, "training": {"maxSteps": 0} | (training or {})} | sections


def served(prepared, messages, **options):
    stock = AutoTokenizer.from_pretrained(prepared.tokenizer_dir)
    return stock.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.parametrize("style", STYLES)
def test_a_prompt_is_what_stock_renders_for_the_last_answer(tmp_path, style):
    rows = [chat("user: Hi", "assistant: Hello", "user: What is it?", "assistant: the end")]
    rows.append(chat("user: Question 0", "assistant: Answer 0"))
    prepared = DataJob(tmp_path, **STYLES[style]).prepare(rows, **evaluation())

    long, short = prepared.held_out_rows
    assert long.prompt_ids == served(prepared, rows[0]["messages"][:-1])
    assert short.prompt_ids == served(prepared, [{"role": "user", "content": "Question 0"}])
    assert (long.prompt, long.expected, long.line) == (rows[0]["messages"][:-1], "the end", 1)
    assert (short.prompt, short.expected, short.line) == (rows[1]["messages"][:1], "Answer 0", 2)
    assert [long.example, short.example] == [len(prepared.eval) - 2, len(prepared.eval) - 1]
    assert (prepared.facts.data.graded_rows, prepared.facts.data.longest_prompt) == (2, len(long.prompt_ids))


def test_the_rows_are_those_of_the_held_out_examples_and_graders_change_no_example(job):
    job.assignment(pairs(1200)[:700], "set/a.jsonl")
    job.assignment(pairs(1200)[700:], "set/b.jsonl")
    dataset = {"uri": "pvc://data/set", "evalFraction": 0.1}
    graded, plain = job.prepare(dataset=dataset, graders=EXACT), job.prepare(dataset=dataset)

    assert (graded.data_hash, plain.held_out_rows, plain.facts.data.graded_rows) == (plain.data_hash, [], None)
    assert [row.example for row in graded.held_out_rows] == list(range(120))
    for row, text in zip(graded.held_out_rows, marked(plain, plain.eval), strict=True):
        number = row.line - 1 + {"a.jsonl": 0, "b.jsonl": 700}[row.file]
        assert (row.prompt, row.expected) == (f"Question {number}", f"Answer {number}")
        assert f"«{row.expected}<" in text
        assert plain.eval.place_of(row.example) == (row.file, row.line)
