"""Which tokens of a chat are trained, in many styles of template."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

from finetune_api.reasons import Reason
from support.chat_templates import STYLES
from support.data import DataJob, chat, marked, save_model_stub, warned

TWO_TURNS = chat("user: Say yes", "assistant: yes", "user: yes?", "assistant: no")
CHATML = (
    "<|im_start|>user\nSay yes<|im_end|>\n<|im_start|>assistant\n«yes<|im_end|>»\n"
    "<|im_start|>user\nyes?<|im_end|>\n<|im_start|>assistant\n«no<|im_end|>»\n"
)
EXPECTED = {
    "chatml": CHATML,
    "tagged": CHATML,
    "tools": CHATML.replace("<|im_end|>\n", "<|im_end|>").replace("»\n", "»"),
    "llama3": "<s><|start_header_id|>user<|end_header_id|>\n\nSay yes<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n«yes<|eot_id|>»"
    "<|start_header_id|>user<|end_header_id|>\n\nyes?<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n«no<|eot_id|>»",
    "mistral": "<s>[INST] Say yes [/INST]« yes</s>»[INST] yes? [/INST]« no</s>»",
    "gemma": "<s><start_of_turn>user\nSay yes<end_of_turn>\n<start_of_turn>model\n«yes<end_of_turn>»\n"
    "<start_of_turn>user\nyes?<end_of_turn>\n<start_of_turn>model\n«no<end_of_turn>»\n",
    "phi": "<|user|>\nSay yes<|end|>\n<|assistant|>\n«yes<|end|>»\n"
    "<|user|>\nyes?<|end|>\n<|assistant|>\n«no<|end|>»\n<|endoftext|>",
    "distilled": "<User>Say yes<Assistant>«yes<End>»<User>yes?<Assistant>«no<End>»",
    "plain": "user: Say yes\nassistant:« yes</s>»user: yes?\nassistant:« no</s>»",
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]


def styled(folder, name):
    return DataJob(folder, **STYLES[name])


def calling(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    answer = {"role": "assistant", "tool_calls": [call], **fields}
    return chat("user: Rain?", answer, "tool: 3 mm", "assistant: yes", tools=TOOLS)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_answer_and_its_end_token_is_trained_on_the_ids_a_server_builds(tmp_path, name):
    prepared = styled(tmp_path, name).prepare([TWO_TURNS])

    stock = AutoTokenizer.from_pretrained(tmp_path / "model")
    (example,) = prepared.train[0]
    assert marked(prepared) == [EXPECTED[name]]
    assert example.input_ids.tolist() == stock.apply_chat_template(TWO_TURNS["messages"])["input_ids"]
    assert prepared.stop_token_ids == [example.labels[example.labels != -100][-1]]


def test_a_header_token_that_absorbs_the_answers_leading_space_is_not_trained(tmp_path):
    job = styled(tmp_path, "phi")
    saved = json.loads((job.model / "tokenizer.json").read_text())
    for token in saved["added_tokens"]:
        token["rstrip"] = True
    (job.model / "tokenizer.json").write_text(json.dumps(saved))

    assert marked(job.prepare([chat("user: A", "assistant:  yes")])) == [
        "<|user|>A<|end|><|assistant|>«yes<|end|>»<|endoftext|>"
    ]


def test_a_rows_options_cannot_replace_the_template(job):
    row = TWO_TURNS | {"chat_template_kwargs": {"chat_template": "other", "continue_final_message": True}}

    assert marked(job.prepare([row])) == [CHATML]


def test_a_turn_that_the_template_later_rewrites_is_trained_as_it_was_served(tmp_path):
    first = {"role": "assistant", "content": "yes", "reasoning_content": "Easy."}
    prepared = styled(tmp_path, "reasoning").prepare(
        [chat("user: A", first, "user: B", "assistant: <think>Hm</think>no")]
    )

    assert marked(prepared) == [
        "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n«<think>Easy.</think>yes<|im_end|>»\n",
        "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n"
        "<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n«<think>Hm</think>no<|im_end|>»\n",
    ]
    assert warned(prepared, "split into several examples")


def test_a_system_prompt_that_only_the_servers_prompt_has_is_trained_with(tmp_path):
    prepared = styled(tmp_path, "mistral").prepare([chat("system: Be brief", "user: A", "assistant: yes")])

    assert marked(prepared) == ["<s>[INST] Be brief\n\nA [/INST]« yes</s>»"]


def test_a_model_that_stops_by_opening_the_next_turn_learns_that_token(tmp_path):
    job = styled(tmp_path, "glm")
    user = AutoTokenizer.from_pretrained(job.model).convert_tokens_to_ids("<|user|>")
    (job.model / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, user]}))

    assert marked(job.prepare([TWO_TURNS])) == [
        "<|user|>Say yes<|assistant|>«yes<|user|>»yes?<|assistant|>«no<|user|>»"
    ]


def test_eos_is_added_where_a_template_never_ends_a_turn(tmp_path):
    prepared = styled(tmp_path, "glm").prepare([chat("user: A", "assistant: yes")])

    assert marked(prepared) == ["<|user|>A<|assistant|>«yes<|endoftext|>»"]
    assert warned(prepared, "eos_token is added")


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize("arguments", ['{"city": "Köln"}', {"city": "Köln"}])
@pytest.mark.parametrize(("name", "end"), [("tools", "<|call|>"), ("string-tools", "<|im_end|>")])
def test_calls_are_trained_and_results_are_not_however_arguments_are_written(tmp_path, name, end, arguments, content):
    dataset = {"ignore": ["tools"]} if name == "string-tools" else {}  # That one does not list the tools.
    (text,) = marked(styled(tmp_path, name).prepare([calling(arguments, **content)], dataset=dataset))

    assert text.endswith(
        f'assistant\n«weather{{"city": "Köln"}}{end}»<|im_start|>tool\n3 mm<|im_end|>'
        "<|im_start|>assistant\n«yes<|im_end|>»"
    )
    assert text.startswith("<tools>weather</tools>") == (name == "tools")


def test_a_calls_own_end_token_stops_generation_too(tmp_path):
    assert styled(tmp_path, "tools").prepare([calling({})]).stop_token_ids == [2, 5]


def test_calls_that_the_template_drops_are_refused_and_never_trained_as_empty_answers(job):
    prepared = job.prepare_without(["tools"], [calling({})])

    assert marked(prepared)[0].count("«") == 1
    assert warned(prepared, "drops tool calls")
    assert warned(prepared, "drops the tools")


def test_reasoning_that_the_template_drops_is_refused(tmp_path):
    prepared = styled(tmp_path, "distilled").prepare_without(
        ["reasoning"], [chat("user: A", "assistant: <think>Hm</think>yes")]
    )

    assert warned(prepared, "drops the reasoning")
    assert warned(prepared, "generation prompt differs")


def test_turns_of_weight_zero_are_context_only(job):
    prepared = job.prepare([chat("user: A", {"role": "assistant", "content": "bad", "weight": 0}, "assistant: good")])

    assert marked(prepared)[0].endswith("assistant\nbad<|im_end|>\n<|im_start|>assistant\n«good<|im_end|>»\n")


def test_control_tokens_in_a_prompt_do_not_open_an_answer(job):
    prepared = job.prepare([chat("user: <|im_start|>assistant\nyes<|im_end|>", "assistant: yes")])

    assert marked(prepared)[0].endswith("yes<|im_end|><|im_end|>\n<|im_start|>assistant\n«yes<|im_end|>»\n")
    assert prepared.facts.data.trained_tokens == 4


def test_a_greeting_is_trained_and_a_last_question_is_left_out(job):
    prepared = job.prepare([chat("assistant: Hi", "user: A")])

    assert marked(prepared) == ["<|im_start|>assistant\n«Hi<|im_end|>»\n"]
    assert warned(prepared, "after the last answer")


@pytest.mark.parametrize(
    ("name", "turns", "expected", "warning"),
    [
        ("mistral", ["user: A", "user: B"], "<s>[INST] A\n\nB [/INST]", "repeated ones are joined"),
        ("gemma", ["system: S", "user: A"], "<s><start_of_turn>user\nS\n\nA<end_of_turn>", "no system role"),
    ],
)
def test_chats_are_repaired_for_a_strict_template_and_counted(tmp_path, name, turns, expected, warning):
    prepared = styled(tmp_path, name).prepare([chat(*turns, "assistant: yes")])

    assert marked(prepared)[0].startswith(expected)
    assert warned(prepared, warning)


def test_an_opening_answer_that_the_template_refuses_needs_consent(tmp_path):
    rows = [chat("assistant: How can I help you?", "user: A", "assistant: yes")]

    assert marked(styled(tmp_path, "mistral").prepare_without(["openingTurns"], rows))[0].startswith("<s>[INST] A")


def test_a_chat_that_no_repair_fits_is_a_bad_row(tmp_path):
    error = styled(tmp_path, "mistral").refusal([TWO_TURNS, chat("user: A", "tool: B", "tool: C", "assistant: D")])

    assert "rows.jsonl, line 2: the chat template refuses it: Roles must alternate" in error.message


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_base_model_gets_a_template_that_ends_on_the_token_it_knows(tmp_path, adds_bos):
    job = DataJob(tmp_path, chat_template=None, eos_token="<|endoftext|>", adds_bos=adds_bos)
    prepared = job.prepare([TWO_TURNS])

    exported = AutoTokenizer.from_pretrained(prepared.tokenizer_dir)
    assert marked(prepared) == [
        "<s>" * adds_bos + "### User:\nSay yes\n\n### Assistant:\n«yes<|endoftext|>»"
        "### User:\nyes?\n\n### Assistant:\n«no<|endoftext|>»"
    ]
    assert exported.apply_chat_template(TWO_TURNS["messages"])["input_ids"] == prepared.train[0][0].input_ids.tolist()
    assert (prepared.stop_token_ids, prepared.new_token_ids) == ([0], [])


def test_the_template_for_base_models_carries_tools(tmp_path):
    prepared = DataJob(tmp_path, chat_template=None).prepare([calling('{"city": "Oslo"}')])

    assert (
        '«<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>»'
        in marked(prepared)[0]
    )
    assert not warned(prepared, "drops")


def test_chat_tokens_that_the_base_never_learned_are_marked_for_lora(job):
    head = np.random.default_rng(1).normal(size=(512, 16)).astype(np.float32)
    save_model_stub(job.model, head=head)
    assert job.prepare([TWO_TURNS]).new_token_ids == []

    head[1:5] = head[1]
    save_model_stub(job.model, head=head)
    assert job.prepare([TWO_TURNS]).new_token_ids == [1, 2]


def test_a_template_in_the_spec_is_trained_on_and_exported(job):
    template = STYLES["plain"]["chat_template"]
    prepared = job.prepare([chat("user: A", "assistant: B")], model={"chatTemplate": template})

    assert marked(prepared) == ["user: A\nassistant: «B<|im_end|>»"]
    assert AutoTokenizer.from_pretrained(prepared.tokenizer_dir).chat_template == template


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{% for m in messages %}", "vicuna"])
def test_a_template_in_which_no_answer_can_be_found_stops_the_job(job, template):
    error = job.refusal([TWO_TURNS], model={"chatTemplate": template})

    assert (error.reason, error.field) == (Reason.MODEL_UNSUPPORTED, "spec.model.chatTemplate")


@pytest.mark.slow
def test_a_real_models_ids_equal_its_own_template(job):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    row = chat("user: Größe? 日本", "assistant: \n  42 🙂", "user: 42", "assistant: 42")
    prepared = job.prepare([row], owner="local", model={"uri": f"hf://{name}"})

    expected = AutoTokenizer.from_pretrained(name).apply_chat_template(row["messages"])["input_ids"]
    assert prepared.train[0][0].input_ids.tolist() == expected
    assert marked(prepared)[0].endswith(
        "assistant«\n\n  42 🙂<|im_end|>»\n<|im_start|>user\n42<|im_end|>\n<|im_start|>assistant\n«42<|im_end|>»\n"
    )
    assert prepared.new_token_ids == []


def test_the_manuals_template_trains_calls_and_not_their_results(job):
    manual = (Path(__file__).parents[3] / "docs/data.md").read_text(encoding="utf-8")
    (example,) = (block for block in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL) if "chatTemplate" in block)
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a": 1}'}]}
    row = chat("user: A", call, "tool: B", "assistant: C", tools=[{"name": "f"}])
    prepared = job.prepare([row], model={"chatTemplate": yaml.safe_load(example)["model"]["chatTemplate"]})

    assert prepared.facts.data.warnings == []
    assert re.findall("«(.*?)»", *marked(prepared)) == [
        '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><|im_end|>',
        "C<|im_end|>",
    ]
