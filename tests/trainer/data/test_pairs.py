"""Rows of pairs in other trainers' shapes, and the pairs that are left out."""

import csv
import io
import json
import re

import datasets
import pandas
import pytest
from transformers import AutoTokenizer

from finetune_api.errors import JobError
from finetune_api.manifest_errors import validated
from support.chat_templates import STYLES
from support.commands import finetune
from support.data import DataJob, chat, marked, warned

DPO = {"training": {"objective": "dpo"}}
QUESTION, GOOD, BAD = "user: Is it red?", "assistant: Yes.", "assistant: No."
PLAIN = {"prompt": "Is it red?", "chosen": "Yes.", "rejected": "No."}
LONG_ROWS = {"ignore": ["longRows"]}
HISTORY = ("user: Hello", "assistant: Hi")


def turns(*given):
    return chat(*given)["messages"]


def written(*earlier):
    opening = "".join("<|im_start|>{}\n{}<|im_end|>\n".format(*turn.split(": ")) for turn in (*earlier, QUESTION))
    return [f"{opening}<|im_start|>assistant\n«{answer}<|im_end|>»\n" for answer in ("Yes.", "No.")]


def transcript(*given):
    return "".join(f"\n\n{turn}" for turn in given).replace("user:", "Human:").replace("assistant:", "Assistant:")


def sharegpt(turn):
    role, text = turn.split(": ")
    return {"from": {"user": "human", "assistant": "gpt"}[role], "value": text}


@pytest.mark.parametrize(
    "row",
    [
        PLAIN,
        {"Question": "Is it red?", "Chosen": "Yes.", "Rejected": "No."},
        {"instruction": "Is it red?", "input": "", "chosen": "Yes.", "rejected": "No."},
        {"query": "Is it red?", "response": "Yes.", "rejected_response": "No."},
        {"prompt": "Is it red?", "chosen": turns(QUESTION, GOOD), "rejected": turns(QUESTION, BAD), "messages": []},
        {"prompt": "User: Is it", "chosen": turns(QUESTION, GOOD), "rejected": turns(QUESTION, BAD)},
        {"chosen_messages": turns(QUESTION, GOOD), "rejected_messages": turns(QUESTION, BAD)},
        {"prompt": "Is it red?", "chosen": json.dumps(turns(GOOD)), "rejected": json.dumps(turns(BAD))},
    ],
    ids=lambda row: "-".join(row),
)
def test_a_pair_with_one_question(job, row):
    assert marked(job.prepare([row], **DPO)) == written()


ROWS_WITH_HISTORY = {
    "trl": {"prompt": turns(*HISTORY, QUESTION), "chosen": turns(GOOD), "rejected": turns(BAD)},
    "trl, implicit": {"chosen": turns(*HISTORY, QUESTION, GOOD), "rejected": turns(*HISTORY, QUESTION, BAD)},
    "openai": {"input": chat(*HISTORY, QUESTION), "preferred_output": turns(GOOD), "non_preferred_output": turns(BAD)},
    "llama-factory": {
        "conversations": list(map(sharegpt, (*HISTORY, QUESTION))),
        "chosen": sharegpt(GOOD),
        "rejected": sharegpt(BAD),
    },
    "hh-rlhf": {"chosen": transcript(*HISTORY, QUESTION, GOOD), "rejected": transcript(*HISTORY, QUESTION, BAD)},
    "hh-rlhf, split": {"prompt": transcript(*HISTORY, QUESTION, "assistant:"), "chosen": "Yes.", "rejected": "No."},
    "ms-swift": chat(*HISTORY, QUESTION, GOOD, rejected_response="No."),
}


@pytest.mark.parametrize("shape", ROWS_WITH_HISTORY)
@pytest.mark.parametrize(("name", "spell"), [("rows.jsonl", str), ("rows.csv", json.dumps), ("rows.csv", repr)])
def test_only_the_last_answer_is_trained(job, shape, name, spell):
    row = ROWS_WITH_HISTORY[shape]
    table = io.StringIO()
    csv.writer(table).writerows([row, [cell if isinstance(cell, str) else spell(cell) for cell in row.values()]])
    prepared = job.prepare(table.getvalue() if name == "rows.csv" else [row], name, **DPO)

    assert (marked(prepared), prepared.facts.data.warnings) == (written(*HISTORY), [])


def test_columns_of_any_name_a_system_prompt_and_answers_that_are_json(job):
    dataset = {"columns": {"prompt": "q", "chosen": "a", "rejected": "b"}, "system": "Be brief"}
    prepared = job.prepare(
        [{"q": "Is it red?", "a": "Yes.", "b": "No."}, {"q": "x", "a": '{"a": 1}', "b": "[1]"}], dataset=dataset, **DPO
    )

    assert marked(prepared)[:2] == written("system: Be brief")
    assert '«{"a": 1}<|im_end|>»' in marked(prepared)[2]


def test_token_ids_and_the_length_with_the_prompt_counted_once(job):
    prepared = job.prepare([{"prompt_ids": [5, 6, 7], "chosen_ids": [8], "rejected_ids": [9, 2]}], **DPO)

    assert [sequence.labels.tolist() for sequence in prepared.train[0]] == [[-100] * 3 + [8], [-100] * 3 + [9, 2]]
    assert (prepared.facts.data.longest, prepared.facts.data.longest_computed) == (9, 6)
    assert prepared.facts.data.longest_computed_split == 6


def test_a_prompt_that_is_shorter_than_its_answer_counts_twice_under_context_parallelism(job):
    data = job.prepare([{"prompt_ids": [5, 6], "chosen_ids": [8], "rejected_ids": [9, 7, 2]}], **DPO).facts.data

    assert (data.longest_computed, data.longest_computed_split) == (6, 8)


@pytest.mark.parametrize(
    ("row", "warning", "consent"),
    [
        (PLAIN | {"rejected": "Yes."}, "two answers are equal", {}),
        (PLAIN | {"rejected": " "}, "an empty answer", {}),
        (PLAIN | {"chosen": "a" * 99 + "b", "rejected": "a" * 99 + "c"}, "before its answers differ", LONG_ROWS),
        (PLAIN | {"prompt": "a" * 99}, "before its answers differ", LONG_ROWS),
        (
            PLAIN | {"chosen": turns(QUESTION, GOOD), "rejected": turns("user: Is it?", BAD)},
            "differ before their answers",
            {"maxBadRows": 1},
        ),
        (
            PLAIN | {"chosen": turns(GOOD, QUESTION, GOOD), "rejected": turns(BAD, QUESTION, GOOD)},
            "in a later user turn",
            {"maxBadRows": 1},
        ),
    ],
)
def test_a_row_that_is_no_pair_needs_consent_unless_it_teaches_nothing(job, row, warning, consent):
    training = {"objective": "simpo", "maxLength": 64}
    if consent:
        assert warning in job.refusal([PLAIN, row], training=training).message
    prepared = job.prepare([PLAIN, row], training=training, dataset=consent)

    assert (marked(prepared), prepared.facts.data.dropped) == (written(), 1)
    (only,) = prepared.facts.data.warnings
    assert only.startswith("1 row (rows.jsonl, line 2): ")
    assert warning in only


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": '{"login": "guest7", "role": "user"}', "rejected": '{"login": "guest7", "role": "admin"}'},
        {"chosen": '{"role": "assistant", "content": "Hi"}', "rejected": '{"role": "assistant", "content": "Go"}'},
        {"chosen": json.dumps(turns(GOOD)), "rejected": "No."},
        {"prompt": "Human: what does that word mean?"},
        {"chosen": "Human: Hi\n\nAssistant: Hello", "rejected": "Human: Hi\n\nAssistant: What?"},
    ],
)
def test_a_string_beside_a_text_prompt_stays_text(job, row):
    row = PLAIN | row
    opening = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"

    assert marked(job.prepare([row], **DPO)) == [
        f"{opening}«{row[name]}<|im_end|>»\n" for name in ("chosen", "rejected")
    ]


@pytest.mark.parametrize("writer", ["pandas", "datasets"])
def test_messages_that_a_library_printed_into_a_table_are_read(job, writer):
    rows = [{"chosen": turns('user: It\'s "red"?\n\\', GOOD), "rejected": turns('user: It\'s "red"?\n\\', BAD)}]
    table = datasets.Dataset.from_list(rows) if writer == "datasets" else pandas.DataFrame(rows)
    table.to_csv(job.folder / "rows.csv")

    assert marked(job.prepare(None, "rows.csv", **DPO)) == marked(job.prepare(rows, **DPO))


def test_a_cell_that_is_cut_short_in_a_column_of_messages_is_refused(job):
    table = io.StringIO()
    cells = ["Is it red?", repr(turns(GOOD)), repr(turns(BAD))]
    csv.writer(table).writerows([PLAIN, cells, cells, [*cells[:2], cells[2][:-9]]])

    assert "line 4: field rejected is plain text or damaged" in job.refusal(table.getvalue(), "rows.csv", **DPO).message


def test_two_texts_without_a_prompt_are_trained_as_they_stand(job):
    row = {"chosen": "Q: When?\nA: It leaves at nine.", "rejected": "Q: When?\nA: It leaves at noon.", "id": "a7"}

    assert marked(job.prepare([row], **DPO)) == [
        f"Q: When?\nA: It leaves at« {end}.<|im_end|>»" for end in ("nine", "noon")
    ]


@pytest.mark.parametrize("dataset", [{}, {"columns": {"chosen": "chosen", "rejected": "rejected"}}])
@pytest.mark.parametrize("opening", ["I am sorry, ", ""])
@pytest.mark.parametrize(
    ("column", "text"), [("ticket", "My parcel is late."), ("ticket", "Late"), ("title", "Is it late?")]
)
def test_no_prompt_is_invented_while_another_column_may_hold_it(job, dataset, opening, column, text):
    row = {column: text, "chosen": f"{opening}we will check.", "rejected": f"{opening}no."}

    assert f"field {column}: the row has no prompt" in job.refusal([row], dataset=dataset, **DPO).message


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma", "mistral", "phi", "glm"])
def test_text_that_holds_the_template_is_not_wrapped_again(tmp_path, style):
    job = DataJob(tmp_path, **STYLES[style])
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    prompt = tokenizer.apply_chat_template(turns(QUESTION), tokenize=False, add_generation_prompt=True)
    asked = tokenizer.apply_chat_template(turns(QUESTION), tokenize=False).removesuffix("<|endoftext|>")
    whole = [tokenizer.apply_chat_template(turns(QUESTION, answer), tokenize=False) for answer in (GOOD, BAD)]
    expected = [text.rpartition("»")[0] for text in marked(job.prepare([PLAIN], **DPO))]

    for cut in (prompt, asked) if style != "glm" else (prompt,):
        row = {"prompt": cut, "chosen": whole[0].removeprefix(cut), "rejected": whole[1].removeprefix(cut)}
        assert [text.removesuffix("»") for text in marked(job.prepare([row], **DPO))] == expected
    implicit = job.prepare([{"chosen": whole[0], "rejected": whole[1]}], **DPO)
    assert [re.sub("[«»]", "", text) for text in marked(implicit)] == [text.replace("«", "") for text in expected]
    single = job.prepare([{"prompt": prompt, "completion": whole[0].removeprefix(prompt)}])
    assert marked(single) == [f"{expected[0]}»"]


def test_text_in_another_models_template_is_refused(job):
    error = job.refusal([PLAIN | {"prompt": "<s>[INST] Is it red? [/INST]"}], **DPO)

    assert "another model's chat template ([INST])" in error.message


def test_a_pair_that_is_cut_after_its_answers_differ_is_kept(job):
    prepared = job.prepare([PLAIN | {"chosen": "b" * 99}], training={"objective": "orpo", "maxLength": 64})
    assert (prepared.facts.data.truncated, warned(prepared, "truncated at maxLength")) == (1, True)


@pytest.mark.parametrize(
    ("content", "name", "sections", "advice"),
    [
        ([PLAIN], "a.jsonl", {}, "to dpo, simpo or orpo"),
        ("prompt,chosen,rejected\na,b,c\n", "a.csv", {}, "to dpo, simpo or orpo"),
        ([{"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}], "a.jsonl", {}, "to dpo, simpo or orpo"),
        ([PLAIN], "a.jsonl", {"dataset": {"columns": {"chosen": "chosen", "rejected": "rejected"}}}, "to dpo, simpo"),
        ([chat(QUESTION, GOOD)], "a.jsonl", DPO, "to causal-lm"),
        ("prompt,completion\na,b\n", "a.csv", DPO, "to causal-lm"),
        (
            [PLAIN],
            "a.jsonl",
            DPO | {"dataset": {"columns": {"prompt": "prompt", "completion": "chosen"}}},
            "to causal-lm",
        ),
    ],
)
def test_rows_of_another_objective_are_refused_with_the_setting_to_change(job, content, name, sections, advice):
    error = job.refusal(content, name, **sections)
    assert (error.field, advice in error.message) == ("spec.training.objective", True)


@pytest.mark.parametrize(
    ("training", "complaint"),
    [
        ({"preference": {}}, "needs the objective dpo"),
        ({"objective": "orpo", "preference": {"loss": "ipo"}}, "only to the objective dpo"),
        ({"objective": "dpo", "preference": {"gamma": 0.5}}, "only to the objective simpo"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(training, complaint):
    with pytest.raises(JobError, match=complaint):
        validated({section: {"uri": "a"} for section in ("model", "dataset", "output")} | {"training": training})


def test_check_shows_both_answers(job):
    spec = job.assignment([PLAIN], **DPO).spec.model_dump(mode="json", exclude_defaults=True)
    manifest = job.folder / "job.json"
    manifest.write_text(json.dumps({"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "spec": spec}))
    _, chosen, rejected = finetune("check", "-f", manifest).out.split("\nExample 1 ")

    assert (chosen.startswith("(chosen)"), "\u27e6Yes." in chosen) == (True, True)
    assert (rejected.startswith("(rejected)"), "\u27e6No." in rejected) == (True, True)
