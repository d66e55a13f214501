"""The held-out rows of a job with graders: each prompt is what stock would serve, with its answer and its columns."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from support.chat_templates import STYLES
from support.data import DataJob, chat, marked, pairs, save_model_stub, warned
from support.images import save_picture, save_vision_model, stock_inputs, stock_processor, turn
from support.tokenizers import CHATML

EXACT = [{"builtin": "exact-match"}]
DPO = {"objective": "dpo"}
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


def test_a_prompt_has_the_system_prompt_the_options_and_the_repairs_of_training(tmp_path):
    job = DataJob(tmp_path / "a", chat_template=CHATML + "{{ 'Quick' if enable_thinking is false }}")
    row = pairs(1)[0] | {"chat_template_kwargs": {"enable_thinking": False}}
    prepared = job.prepare([row], **evaluation(dataset={"system": "Be brief"}))
    messages = chat("system: Be brief", "user: Question 0")["messages"]
    assert prepared.held_out_rows[0].prompt_ids == served(prepared, messages, enable_thinking=False)
    assert prepared.held_out_rows[0].prompt == "Question 0"

    job = DataJob(tmp_path / "b", **STYLES["gemma"])
    prepared = job.prepare([chat("user: Question 0", "assistant: A")], **evaluation(dataset={"system": "Be brief"}))
    (row,) = prepared.held_out_rows
    assert row.prompt_ids == served(prepared, chat("user: Be brief\n\nQuestion 0")["messages"])
    assert row.prompt == messages


def test_an_expected_answer_has_no_reasoning_and_has_tool_calls_as_the_template_writes_them(tmp_path):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"city":"Oslo"}'}}]}
    rows = [chat("user: Where?", call, tools=tools), chat("user: Why?", "assistant: <think>Hm</think>\n\nSo")]
    prepared = DataJob(tmp_path, **STYLES["tools"]).prepare(rows, **evaluation())

    assert [row.expected for row in prepared.held_out_rows] == ['look{"city": "Oslo"}', "So"]
    assert prepared.held_out_rows[0].prompt_ids == served(prepared, rows[0]["messages"][:1], tools=tools)


def test_text_that_is_trained_verbatim_is_asked_verbatim(job):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    prepared = job.prepare([{"prompt": prompt, "completion": "Hello<|im_end|>"}], **evaluation())
    (row,) = prepared.held_out_rows
    assert (row.prompt_ids, row.expected) == (served(prepared, chat("user: Hi")["messages"]), "Hello")

    rows = [{"chosen": "The sky is blue", "rejected": "The sky is green"}]
    (row,) = job.prepare(rows, **evaluation(DPO)).held_out_rows
    assert (row.prompt, row.expected) == ("The sky is", " blue")
    assert row.prompt_ids == AutoTokenizer.from_pretrained(job.model)("The sky is").input_ids


def test_a_pair_is_asked_its_prompt_and_expects_its_chosen_answer(job):
    history = chat("user: Hi", "assistant: Hello", "user: Well?")["messages"]
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("Good", "Bad"))
    prepared = job.prepare([{"chosen": history + chosen, "rejected": history + rejected}], **evaluation(DPO))
    (row,) = prepared.held_out_rows
    assert (row.prompt, row.prompt_ids, row.expected) == (history, served(prepared, history), "Good")

    (row,) = job.prepare([{"prompt": "Q", "chosen": "Good", "rejected": "Bad"}], **evaluation(DPO)).held_out_rows
    assert (row.prompt, row.expected, row.columns) == ("Q", "Good", {"chosen": "Good", "rejected": "Bad"})


def test_a_row_of_tokens_is_asked_what_precedes_its_last_trained_span(job):
    ids = AutoTokenizer.from_pretrained(job.model)("abcdefg<|im_end|>").input_ids
    rows = [{"input_ids": ids, "completion_mask": [0, 0, 1, 0, 0, 1, 1, 1]}, {"input_ids": ids[::-1]}]
    prepared = job.prepare(rows, **evaluation())

    assert [(row.prompt_ids, row.prompt, row.expected) for row in prepared.held_out_rows] == [(ids[:5], "abcde", "fg")]
    assert warned(prepared, "1 row (rows.jsonl, line 2): held out but not graded")


def test_plain_text_is_not_graded_and_a_job_with_nothing_else_is_refused(job):
    error = job.refusal([{"text": "Plain words"}], "text.jsonl", **evaluation())
    assert "they are plain text" in error.message
    assert "none of the held-out rows can be graded" in job.refusal([{"input_ids": [5, 6, 7]}], **evaluation()).message

    mix = [{"uri": "pvc://data/text.jsonl"}, {"uri": "pvc://data/rows.jsonl"}]
    prepared = job.prepare(pairs(2), **evaluation(dataset={"uri": None, "mix": mix}))
    assert [(row.file, row.example) for row in prepared.held_out_rows] == [("mix[1] rows.jsonl", n) for n in (1, 2)]
    assert warned(prepared, "held out but not graded")


def test_max_length_does_not_cut_a_prompt_and_one_that_fills_the_context_needs_consent(job):
    row = chat(
        "user: Hi", "assistant: Hello", *["user: " + "x" * 40, "assistant: More"] * 3, "user: So?", "assistant: Yes"
    )
    rows, sections = [row, chat("user: Hi there", "assistant: Hello")], evaluation({"maxLength": 30})
    prepared = job.prepare(rows, **sections)
    assert prepared.held_out_rows[0].prompt_ids == served(prepared, row["messages"][:-1])
    assert prepared.held_out_rows[0].expected == "Yes"
    assert prepared.facts.data.longest == 30 < prepared.facts.data.longest_prompt

    save_model_stub(job.model, max_position_embeddings=prepared.facts.data.longest_prompt)
    prepared = job.prepare_without(["longRows"], rows, **sections)
    assert [row.line for row in prepared.held_out_rows] == [2]
    assert warned(prepared, "line 1): the prompt fills the model's context")
    assert warned(prepared, "line 2): the model's context ends before")


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4", "idefics3", "mistral3"])
def test_a_prompt_with_images_is_what_the_models_own_processor_gives(job, family):
    job.model = save_vision_model(job.folder / "vision", family)
    picture = save_picture(job.folder / "a.png")
    save_picture(job.folder / "b.png", (16, 32), seed=1)
    asked = [turn("user", None, "One?"), turn("assistant", "A"), turn("user", "And", None, "?")]
    row = {"messages": [*asked, turn("assistant", "B")], "images": ["a.png", "b.png"]}
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    rows = [row, row | {"images": [url, "b.png"]}]
    prepared = job.prepare(rows, **evaluation())

    stock = stock_inputs(stock_processor(job.model), row | {"messages": asked}, job.folder, prompt=True)
    assert [own.prompt_ids for own in prepared.held_out_rows] == stock["input_ids"].tolist() * 2
    assert prepared.held_out_rows[0].prompt == asked
    assert prepared.held_out_rows[1].columns["images"] == [None, "b.png"]
    assert (len(prepared.train), prepared.train.images.processor_dir) == (0, prepared.eval.images.processor_dir)
    if family == "qwen3_vl":
        assert "cuts off an image of the prompt" in job.refusal(rows, **evaluation({"maxLength": 30})).message


def test_the_answer_column_is_expected_and_is_not_counted_as_lost(job):
    sentence = "This is the whole truth of it."
    rows = [
        row | {"Answer": answer, "Gold": 1.5} for row, answer in zip(pairs(3), (sentence, None, ["a"]), strict=True)
    ]
    assert job.refusal(rows).message.endswith("ignore: [answer]")

    prepared = job.prepare(rows, **evaluation())
    assert [row.expected for row in prepared.held_out_rows] == [sentence, "Answer 1", '["a"]']
    assert warned(prepared, "line 2): the answer column is empty")
    assert warned(prepared, "line 3): the answer column holds a list")
    assert warned(prepared, "does not use gold;")

    named = job.prepare(rows, **evaluation(dataset={"columns": {"answer": "gold"}, "ignore": ["answer", "gold"]}))
    assert [row.expected for row in named.held_out_rows] == ["1.5"] * 3
    error = job.refusal(rows, **evaluation(dataset={"columns": {"answer": "golden"}}))
    assert (error.field, error.message[-18:]) == ("spec.dataset.columns.answer", "Did you mean gold?")


def test_naming_the_answer_column_without_graders_does_not_hide_it(job):
    rows = [row | {"gold": "This is the whole truth of it."} for row in pairs(2)]
    prepared = job.prepare_without(["gold"], rows, dataset={"columns": {"answer": "gold"}})

    assert warned(prepared, "the job has no graders, so the answer column is not used")


def test_a_function_gets_every_column_with_its_own_name_and_type(job):
    (job.folder / "rewards.py").write_text("def score(completions, **_):\n    return [0.0] * len(completions)\n")
    rows = [pairs(1)[0] | {"Test Cases": [{"n": 1.5}], "hint": "Think of the sea \ud83d"}, pairs(2)[1] | {"n": 7}]
    content = "".join(json.dumps(row) + "\n" for row in rows)
    assert job.refusal(content, **evaluation()).message.endswith("ignore: [hint]")

    prepared = job.prepare(content, **evaluation(**FUNCTION))
    assert [row.columns for row in prepared.held_out_rows] == [
        {"completion": "Answer 0", "Test Cases": [{"n": 1.5}], "hint": "Think of the sea ?", "n": None},
        {"completion": "Answer 1", "Test Cases": None, "hint": None, "n": 7},
    ]
    assert prepared.facts.data.warnings == []
    with_image = [pairs(1)[0] | {"photo": "cat.png"}]
    assert job.refusal(with_image, **evaluation(**FUNCTION)).message.endswith("ignore: [images]")


def test_numbers_are_numbers_in_tables_and_in_parquet(job):
    table = "question,answer,weight,zip,hard,size\nA,42,1,01234,True,3\nB,7,0.50,99999,False,big\nC,1,,1,True,4\n"
    rows = job.prepare(table, "rows.csv", **evaluation()).held_out_rows
    expected = {"question": "A", "answer": 42, "weight": 1.0, "zip": "01234", "hard": True, "size": "3"}
    assert json.dumps(rows[0].columns) == json.dumps(expected)
    assert (rows[0].expected, rows[0].line, rows[2].columns["weight"]) == ("42", 2, None)

    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    columns = pa.table({"prompt": ["Q"], "label": [1], "weight": [0.25], "code": ["12"]})
    pq.write_table(columns.replace_schema_metadata({"huggingface": json.dumps(features)}), job.folder / "rows.parquet")
    (row,) = job.prepare(name="rows.parquet", **evaluation(dataset={"columns": {"answer": "label"}})).held_out_rows
    assert (row.expected, row.place) == ("yes", "rows.parquet, row 1")
    assert row.columns == {"label": 1, "weight": 0.25, "code": "12"}


def test_the_answer_column_ends_a_chat_only_if_the_row_is_never_trained(job):
    open_chats = [chat("user: Sum?", answer=4), chat("user: Hi", "assistant: Hello", "user: Sum?", answer=5)]
    job.assignment(open_chats, "eval.jsonl")
    prepared = job.prepare(pairs(3), dataset={"evalUri": "pvc://data/eval.jsonl"}, graders=EXACT)

    assert [row.expected for row in prepared.held_out_rows] == ["4", "5"]
    assert [row.prompt_ids for row in prepared.held_out_rows] == [served(prepared, c["messages"]) for c in open_chats]
    assert all(
        text.endswith(f"«{n}<|im_end|>»\n") for n, text in zip("45", marked(prepared, prepared.eval), strict=True)
    )
    ungraded = job.prepare(open_chats, training={"maxSteps": 0})
    assert (marked(ungraded, ungraded.eval), ungraded.facts.data.warnings) == (marked(prepared, prepared.eval), [])
    trained = job.refusal(open_chats[:1], dataset={"evalFraction": 0.5}, graders=EXACT)
    assert "line 1: the chat has no answer to train on" in trained.message


@pytest.mark.parametrize("row", [chat("user: Sum?"), {"prompt": "Sum?"}])
def test_a_row_without_any_answer_is_refused(job, row):
    assert "needs its expected answer" in job.refusal([row], **evaluation()).message


def test_only_eval_uri_needs_the_named_answer_column(job):
    job.assignment([{"prompt": "Sum?", "gold": "4"}], "eval.jsonl")
    dataset = {"evalUri": "pvc://data/eval.jsonl", "columns": {"answer": "gold"}}
    (row,) = job.prepare(pairs(3), dataset=dataset, graders=EXACT).held_out_rows

    assert (row.file, row.prompt, row.expected) == ("eval.jsonl", "Sum?", "4")


def test_expected_answers_that_exact_match_could_never_see_whole_draw_a_warning(job):
    def warns(tokens, graders=EXACT):
        sections = evaluation(graders=graders, generation={"maxNewTokens": tokens})
        return warned(job.prepare(pairs(1), **sections), "longer than generation.maxNewTokens")

    assert [warns(7), warns(8), warns(7, [{"builtin": "number"}])] == [True, False, False]
