"""No held-out row asks what the model is trained on, and contradictory labels are named."""

import numpy as np
import pytest

from finetune_trainer.preparation.records import open_prepared
from support.data import DataJob, chat, jsonl, marked, pairs, warned
from support.runs import TinyJob

QUARTER = {"evalFraction": 0.25}


def questions(prepared, examples):
    return {text.partition("user\n")[2].partition("<|im_end|>")[0] for text in marked(prepared, examples)}


def assert_apart(prepared, held_out):
    assert len(questions(prepared, prepared.eval)) == held_out
    assert not questions(prepared, prepared.eval) & questions(prepared, prepared.train)


def test_rows_with_one_prompt_are_held_out_together(job):
    rows = [row | {"completion": answer} for answer in "AAB" for row in pairs(40)]
    rows[-1]["prompt"] += " "
    prepared = job.prepare(rows, dataset=QUARTER)

    assert len(prepared.eval) == 30
    assert not {text.strip() for text in questions(prepared, prepared.eval)} & questions(prepared, prepared.train)


def test_that_holds_over_a_mix_whose_sources_have_other_shapes_and_system_prompts(job):
    job.assignment([chat(f"user: {row['prompt']}", "assistant: A") for row in pairs(40)], "chats.jsonl")
    job.assignment(pairs(40))
    mix = [{"uri": "pvc://data/rows.jsonl"}, {"uri": "pvc://data/chats.jsonl", "system": "Be brief"}]

    assert_apart(job.prepare(dataset=QUARTER | {"uri": None, "mix": mix}), 10)


def test_that_holds_for_pairs_and_for_token_ids(job):
    rows = [{"prompt": row["prompt"], "chosen": "A", "rejected": worse} for row in pairs(40) for worse in "BCDE"]
    assert_apart(job.prepare(rows, dataset=QUARTER, training={"objective": "dpo"}), 10)

    rows = [{"input_ids": [5, ask, say], "labels": [-100, -100, say]} for ask in range(10, 50) for say in (7, 8)]
    prepared = job.prepare(rows, dataset=QUARTER)
    asked = [{int(example[0].input_ids[1]) for example in split} for split in (prepared.train, prepared.eval)]
    assert (len(asked[0]), len(asked[1])) == (30, 10)


def test_a_chat_goes_with_those_that_begin_like_it_and_not_with_those_that_only_greet_alike(job):
    short = [(f"user: Question {number}", "assistant: A") for number in range(20)]
    rows = [chat(*turns, *more) for turns in short for more in ((), ("user: And?", "assistant: B"))]
    assert_apart(job.prepare(rows, dataset=QUARTER), 5)

    forked = [chat(*turns, f"user: {more}", "assistant: B") for turns in short for more in ("And?", "Why?")]
    assert_apart(job.prepare(forked, dataset=QUARTER), 5)

    greeted = [chat("user: Hello", "assistant: Hi", *turns) for turns in short]
    assert len(job.prepare(greeted, dataset=QUARTER).eval) == 5
    for seed in range(6):  # One of these draws the row that is only the greeting.
        prepared = job.prepare(
            [*greeted, chat("user: Hello", "assistant: Hi")], dataset=QUARTER, training={"seed": seed}
        )
        assert len(prepared.eval) >= 4
        assert all("Question" in text for text in marked(prepared, prepared.eval))


def test_rows_that_all_have_one_prompt_are_told_apart_by_their_answers(job):
    rows = [{"prompt": "Write a poem.", "completion": f"Poem {number % 20}"} for number in range(40)]
    prepared = job.prepare(rows, dataset=QUARTER)

    assert len(prepared.eval) == 10
    assert not set(marked(prepared, prepared.eval)) & set(marked(prepared))


def test_distinct_rows_are_drawn_as_stored_runs_drew_them(job):
    drawn = np.flatnonzero(np.random.RandomState(0).permutation(40) < 10)
    prepared = job.prepare(pairs(40), dataset=QUARTER)

    assert questions(prepared, prepared.eval) == {f"Question {number}" for number in drawn}


def test_rows_of_eval_uri_whose_prompt_is_trained_are_left_out_and_counted(job):
    (job.folder / "eval.jsonl").write_text(jsonl(row | {"completion": "Other"} for row in pairs(43)[30:]))
    dataset = {"evalUri": "pvc://data/eval.jsonl"}
    prepared = job.prepare(pairs(40), dataset=dataset)

    assert_apart(prepared, 3)
    assert len(prepared.train) == 40
    assert warned(prepared, "10 of the 13 rows of evalUri have a prompt that is also trained")
    assert job.prepare(pairs(43), dataset=dataset).eval is None  # These cached examples must not hide the refusal.
    assert "need held-out rows" in job.refusal(pairs(43), dataset=dataset, output={"select": "best"}).message


@pytest.mark.slow
def test_a_later_stage_does_not_hold_out_what_an_earlier_one_trained(tmp_path):
    parent = TinyJob.create(tmp_path / "parent", dataset=QUARTER, training={"maxSteps": 1})
    (tmp_path / "parent/rows.jsonl").write_text(jsonl(pairs(40)))
    parent.train()
    first = open_prepared(parent.planned())
    job = DataJob(tmp_path)

    for part in ("", "/model", f"/checkpoints/{parent.checkpoints()[0]}"):
        model = {"uri": f"{parent.output}{part}"}
        second = job.prepare(pairs(41), model=model, dataset=QUARTER, training={"seed": 7})
        assert len(second.eval) == 10
        assert not questions(second, second.eval) & questions(first, first.train)
    (job.folder / "eval.jsonl").write_text(jsonl(pairs(40)))
    second = job.prepare(pairs(50)[40:], model=model, dataset={"evalUri": "pvc://data/eval.jsonl"})
    assert questions(second, second.eval) == questions(first, first.eval)
    (parent.output / "prompts.npz").unlink()
    assert warned(job.prepare(pairs(41), model=model, dataset=QUARTER), "kept no list of its prompts")


def test_a_text_with_two_labels_and_labels_that_differ_in_case_are_named(job):
    rows = (
        "text,category\nWhere is my card?,card_arrival\nIt is late,Card Arrival\nLost it,lost\nWhere is my card?,lost\n"
    )
    prepared = job.prepare(rows, "a.csv", dataset={"columns": {"prompt": "text", "completion": "category"}})

    assert warned(prepared, "1 text has two labels or more, such as 'card_arrival' and 'lost'")
    assert warned(prepared, 'a.csv, line 2: "Where is my card?"')
    assert warned(prepared, "card_arrival / Card Arrival")


def test_several_free_answers_to_one_prompt_draw_no_warning(job):
    rows = [{"prompt": "A", "completion": f"This is answer {number}, in many words of its own."} for number in range(2)]

    assert job.prepare(rows).facts.data.warnings == []
