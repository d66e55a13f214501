"""What rows of each shape become, and which rows are refused."""

import json

import pytest

from finetune_api.reasons import Reason
from support.chat_templates import STYLES
from support.data import DataJob, chat, marked, pairs, save_model_stub, warned

EXCHANGE = "<|im_start|>user\nSay\n\nhi<|im_end|>\n<|im_start|>assistant\n«Hi<|im_end|>»\n"
USER, ASSISTANT = {"role": "user", "content": "Say\n\nhi"}, {"role": "assistant", "content": "Hi"}
MASKED = {"objective": "masked-lm"}


@pytest.mark.parametrize(
    ("shape", "row"),
    [
        ("messages", {"messages": [USER, ASSISTANT], "tools": []}),
        ("messages", [USER, ASSISTANT]),
        ("messages", chat(USER | {"content": [{"type": "text", "text": t} for t in ("Say\n", "\nhi")]}, ASSISTANT)),
        ("sharegpt", {"conversations": [{"from": "human", "value": "Say\n\nhi"}, {"from": "GPT", "value": "Hi"}]}),
        ("alpaca", {"instruction": "Say", "input": "hi", "output": "Hi"}),
        ("alpaca", {"instruction": "Say\n\nhi", "input": "", "output": "Hi"}),
        ("alpaca", {"instruction": "Say", "context": "hi", "response": "Hi"}),
        ("prompt-completion", {"prompt": "Say\n\nhi", "completion": "Hi"}),
        ("prompt-completion", {" Question": "Say\n\nhi", "ANSWER": "Hi"}),
        ("prompt-completion", {"prompt": [USER], "completion": [ASSISTANT]}),
        ("prompt-completion", {"prompt": "Say\n\nhi ", "completion": [USER, ASSISTANT]}),
    ],
)
def test_every_shape_of_one_exchange_gives_the_same_example(job, shape, row):
    prepared = job.prepare([row, row])

    assert marked(prepared) == [EXCHANGE] * 2
    assert (prepared.facts.data.format, prepared.facts.data.warnings) == (shape, [])


def test_system_and_history_columns_become_turns(job):
    prepared = job.prepare([{"system": "S", "history": [["A", "B"]], "instruction": "Say\n\nhi", "output": "Hi"}])

    opening = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n«B<|im_end|>»\n"
    assert marked(prepared) == [opening + EXCHANGE]


def test_a_prompt_is_kept_before_a_completion_that_opens_with_another_turn(job):
    prepared = job.prepare([{"prompt": [{"role": "system", "content": "S"}], "completion": [USER, ASSISTANT]}])

    assert marked(prepared) == ["<|im_start|>system\nS<|im_end|>\n" + EXCHANGE]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}])
def test_an_answer_that_is_switched_off_is_context_only(job, switch):
    prepared = job.prepare([chat(USER, ASSISTANT | switch, USER, ASSISTANT | {"train": True, "loss": 0.0})])

    assert marked(prepared) == [EXCHANGE.replace("«", "").replace("»", "") + EXCHANGE]


@pytest.mark.parametrize(
    ("calls", "written"),
    [
        *(([{"name": "f", name: {"a": 1}}], '{"a": 1}') for name in ("arguments", "parameters", "args", "input")),
        ('{"name": "f", "arguments": {"a": 1}}', '{"a": 1}'),
        ([{"name": "f", "id": "call_1", "type": "tool_call"}], "{}"),
    ],
)
def test_a_call_keeps_its_arguments_however_it_is_written(tmp_path, calls, written):
    prepared = DataJob(tmp_path, **STYLES["tools"]).prepare([chat(USER, {"role": "assistant", "tool_calls": calls})])

    assert marked(prepared)[0].endswith(f"«f{written}<|call|>»")


def test_a_table_holds_the_templates_variables_as_json(job):
    template = "{{ mood }}" + STYLES["chatml"]["chat_template"]
    table = 'prompt,completion,chat_template_kwargs\n"Say\n\nhi",Hi,"{""mood"": ""calm""}"\n'

    assert marked(job.prepare(table, "rows.csv", model={"chatTemplate": template})) == ["calm" + EXCHANGE]


@pytest.mark.parametrize("row", [{"text": "A <unk>"}, {"prompt": "A <unk>", "completion": "B"}])
def test_unknown_tokens_are_reported_and_many_are_refused(job, row):
    settings = job.model / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"unk_token": "<unk>"}))

    assert warned(job.prepare([row, dict.fromkeys(row, "yes no " * 50)]), "writes its unknown token")
    assert warned(job.prepare_without(["unknownTokens"], [row]), "writes its unknown token")


def test_columns_choose_among_the_fields_and_unused_ones_are_refused_otherwise(job):
    rows = [{"text": "Say\n\nhi", "Short Reply": "Hi"}]

    assert marked(job.prepare(rows, dataset={"columns": {"prompt": "text", "completion": "short reply"}})) == [EXCHANGE]
    assert marked(job.prepare_without(["short_reply"], rows)) == ["«Say\n\nhi<|im_end|>»"]


def test_unknown_and_misspelt_columns_list_the_ones_found(job):
    rows = [{"ticket": "A", "reply": "B"}]
    misspelt = job.refusal(rows, dataset={"columns": {"prompt": "ticket", "completion": "replay"}})

    assert "its columns are ticket, reply" in job.refusal(rows).message
    assert (misspelt.field, misspelt.message.endswith("Did you mean reply?")) == ("spec.dataset.columns", True)


@pytest.mark.parametrize("number", ["42", "1.50", "1e3", "-0.0", "12345678901234567890", "true"])
def test_a_json_value_as_an_answer_is_trained_as_it_was_written(job, number):
    assert f"«{number}<|im_end|>»" in marked(job.prepare(f'{{"prompt": "A", "completion": {number}}}'))[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "A", "chosen": "B", "rejected": "C"}, "preference pairs"),
        ({"input": chat(USER), "preferred_output": [], "non_preferred_output": []}, "preference pairs"),
        ({"prompt": "A", "completion": "B", "label": False}, "preference labels"),
        ({"prompt": "A", "completion": "B", "label": 0}, "preference labels"),
        ({"prompt": "A", "completion": "B", "label": "TRUE"}, "preference labels"),
        (chat(USER, ASSISTANT, images=["cat.png"]), "images"),
        (chat(USER | {"content": [{"type": "image_url", "image_url": {}}]}, ASSISTANT), "images"),
    ],
)
def test_other_tasks_are_refused_by_name_whatever_is_tolerated(job, row, words):
    error = job.refusal([row], dataset={"maxBadRows": 9})

    assert (error.reason, words in error.message) == (Reason.DATASET_INVALID, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"messages": [', "not valid JSON"),
        ('{"message": []}', "field messages is missing"),
        ("7", "must be an object"),
        ('{"messages": [{"role": "critic", "content": "A"}]}', "messages[0].role is 'critic'"),
        ('{"messages": [{"role": "user"}]}', "messages[0].content is missing"),
        ('{"messages": [{"role": "user", "content": {"a": 1}}]}', "messages[0].content must be text"),
        ('{"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]}', "weight must be 0 or 1"),
        ('{"messages": [{"role": "assistant", "content": "\\ud83d"}]}', "half of a surrogate pair"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}', "[0].arguments"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "params": {"a": 1}}]}]}', "has 'params'"),
        ('{"messages": [], "messages": []}', "given twice"),
        pytest.param('{"messages": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64", id="deep"),
        pytest.param("[" * 100_000, "nested more than 64", id="very deep"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field_or_counted_when_tolerated(job, line, words):
    content = '{"messages": [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]}\n\n' + line
    error = job.refusal(content)
    facts = job.prepare(content, dataset={"maxBadRows": 1}).facts.data

    assert error.message.startswith("rows.jsonl, line 3: ")
    assert words in error.message
    assert (facts.rows, facts.examples, facts.dropped) == (2, 1, 1)
    assert "rows.jsonl, line 3" in facts.warnings[0]


def test_a_gap_in_the_first_row_does_not_change_how_the_others_are_read(job):
    rows = [{"input": "A", "output": "B"}, {"instruction": "C", "input": "D", "output": "E"}]

    assert "line 1: field instruction is missing" in job.refusal(rows).message


def test_empty_prompts_are_counted(job):
    assert warned(job.prepare("question,answer\n,A\n ,B\n", "rows.csv"), "2 rows (first: rows.csv, line 2): the user's")


def test_more_bad_rows_than_tolerated_fail(job, caplog):
    error = job.refusal([*pairs(1), {}, {}, {}], dataset={"maxBadRows": 2})

    assert "line 4" in error.message
    assert [line.split(": ")[0] for line in caplog.messages] == [f"Skipped rows.jsonl, line {n}" for n in (2, 3)]


def test_cut_and_dropped_rows_are_counted(job):
    rows = [{"prompt": p, "completion": c} for p, c in (("A", "B"), ("A", "B" * 99), ("A" * 99, "B"), ("A", " "))]
    prepared = job.prepare_without(["longRows"], rows, training={"maxLength": 20})

    facts = prepared.facts.data
    assert (facts.rows, facts.examples, facts.dropped, facts.truncated) == (4, 2, 2, 1)
    assert (facts.tokens, facts.trained_tokens, facts.longest) == (12 + 20, 2 + 11, 20)
    assert warned(prepared, "line 3): an answer starts beyond maxLength")


@pytest.mark.parametrize("rows", [[], [chat("user: A")], [{"text": " "}], [{"input_ids": [1, 2], "labels": [1, -100]}]])
def test_a_dataset_with_nothing_to_train_on_fails(job, rows):
    assert "nothing to train on" in job.refusal(rows).message


@pytest.mark.parametrize(
    ("adds_bos", "text", "windows"),
    [
        (False, "0123456789", ["0123", "4567", "89<|im_end|>"]),
        (False, "01234567", ["0123", "4567", "7<|im_end|>"]),
        (True, "01234", ["<s>012", "<s>34<|im_end|>"]),
        (True, "<s>01<|im_end|>", ["<s>01<|im_end|>"]),
    ],
)
def test_text_is_split_into_windows_with_one_bos_each_and_one_eos(tmp_path, adds_bos, text, windows):
    prepared = DataJob(tmp_path, adds_bos=adds_bos).prepare([{"text": text}], training={"maxLength": 4})

    assert marked(prepared) == [f"«{window}»" for window in windows]
    assert prepared.facts.data.truncated == 0


def test_masked_lm_reads_a_sequence_a_line_and_never_masks_special_tokens(tmp_path):
    job = DataJob(tmp_path, adds_bos=True)
    save_model_stub(job.model, model_type="esm")
    lines = job.prepare("MKVLA\n\nMK\n", "proteins.txt", training=MASKED | {"maxLength": 4})
    fasta = job.prepare(">one\nMKV\nla*\n>two\nMK\n", "proteins.fasta", training=MASKED | {"maxLength": 4})

    assert marked(lines) == marked(fasta) == ["<s>«MKV»", "<s>«LA»", "<s>«MK»"]
    assert lines.facts.data.trained_tokens == 7


def test_masked_lm_refuses_chats(job):
    assert "masked-lm trains on plain text" in job.refusal(pairs(1), training=MASKED).message


def test_tokenized_rows_are_used_as_given_and_need_no_tokenizer(job):
    for file in job.model.glob("tokenizer*"):
        file.unlink()
    padded = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    prepared = job.prepare([{"input_ids": [5, 6]}, {"input_ids": [5, 6, 7], "labels": [-100, 9, 511]}, padded])

    assert [(e.input_ids.tolist(), e.labels.tolist()) for (e,) in prepared.train] == [
        ([5, 6], [5, 6]),
        ([5, 6, 7], [-100, 9, 511]),
        ([5, 6, 7], [-100, -100, 7]),
    ]
    assert (prepared.tokenizer_dir, prepared.facts.data.trained_tokens) == (None, 4)
    assert "no tokenizer" in job.refusal(pairs(1)).message


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input_ids": [1, 512]}, "input_ids holds 512, outside the model's vocabulary"),
        ({"input_ids": [1, -100]}, "input_ids holds -100"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels holds -1"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 values"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 10**30]}, "too large to be a token id"),
    ],
)
def test_impossible_tokens_are_refused(job, row, words):
    assert words in job.refusal([row]).message
