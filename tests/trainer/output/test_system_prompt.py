"""dataset.system travels in the exported chat template."""

import json
import shutil

import pytest
from transformers import AutoProcessor

from finetune_trainer.output.export.system_prompt import has_system_prompt
from support.chat_templates import STYLES
from support.companions import companions_of
from support.data import DataJob, chat, jsonl, marked
from support.images import save_picture, save_vision_model, turn
from support.runs import TinyJob
from support.tokenizers import CHATML

SYSTEM = 'Say "{{ 7 * 7 }}" {% endif %} {# it\'s #} \\n \\é C:\\new\r\n\t😀 CONTENT\n'
SYSTEM += "{#- The model's own template follows. #}\n."
ROW = chat("user: What is it?", "assistant: Zanswer")
OWN = chat("system: Be brief.", "user: What is it?", "assistant: Zanswer")
PARTS_ONLY = CHATML.replace("message.content", "(message.content | map(attribute='text') | select | join)")
TEMPLATES = STYLES | {
    "parts": {"chat_template": PARTS_ONLY},
    "leading-space": {"chat_template": "\n  {% if true %}{% endif %} " + CHATML},
    "none": {"chat_template": None},
}
TOOL = {"type": "function", "function": {"name": "look", "description": "Look", "parameters": {}}}


def served(tokenizer, row, *, parts=False):
    messages = [turn(m["role"], m["content"]) if parts else m for m in row["messages"][:-1]]
    return tokenizer.apply_chat_template(messages, tools=row.get("tools"), add_generation_prompt=True, tokenize=False)


def assert_serves_as_trained(job, rows, *, parts=False, **sections):
    _, tokenizer, _ = companions_of(job, rows, **sections)
    for row, text in zip(rows, marked(job.prepare(rows, **sections)), strict=True):
        prompt = served(tokenizer, row, parts=parts)
        # A prompt may open the reasoning, or end in a space that joins the answer's first token.
        assert prompt.removesuffix("<think>").rstrip(" ") == text.partition("«")[0].removesuffix("<think>").rstrip(" ")
    return tokenizer


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_server_builds_the_prompt_that_was_trained(tmp_path, style):
    job = DataJob(tmp_path, **TEMPLATES[style])
    tokenizer = assert_serves_as_trained(job, [ROW, OWN], parts=style == "parts", dataset={"system": SYSTEM})

    assert served(tokenizer, ROW, parts=style == "parts").count(SYSTEM) == 1
    assert "7 * 7" not in served(tokenizer, OWN, parts=style == "parts")


@pytest.mark.parametrize("in_files", [False, True])
def test_each_named_template_that_was_trained_has_it(tmp_path, in_files):
    named = {"default": STYLES["gemma"]["chat_template"], "tool_use": "{{ tools[0].function.name }}" + CHATML}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    job = DataJob(tmp_path, **STYLES["gemma"] | {"chat_template": None if in_files else listed})
    if in_files:
        (job.model / "additional_chat_templates").mkdir()
        (job.model / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
        (job.model / "chat_template.jinja").write_text(named["default"])
    named_tools = ROW | {"tools": [TOOL]}
    _, tokenizer, _ = companions_of(job, [ROW], dataset={"system": "Be kind."})

    assert served(tokenizer, named_tools).startswith("look<|im_start|>system\nBe kind.<|im_end|>")
    assert served(tokenizer, ROW).startswith("<s><start_of_turn>user\nBe kind.\n\nWhat is it?")


@pytest.mark.parametrize("has_role", [True, False])
@pytest.mark.parametrize("parts", [(None, "What is it?"), ("What is ", None)])
def test_the_processor_has_it_for_chats_with_images(tmp_path, has_role, parts):
    job = DataJob(tmp_path)
    job.model = save_vision_model(tmp_path / "base", "gemma3")
    settings = json.loads((job.model / "tokenizer_config.json").read_text())
    if not has_role:
        refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        settings["chat_template"] = refusal + settings["chat_template"]
    (job.model / "tokenizer_config.json").write_text(json.dumps(settings))
    (job.model / "chat_template.json").write_text(json.dumps({"chat_template": settings["chat_template"]}))
    row = {"messages": [turn("user", *parts), turn("assistant", "A cat")], "images": ["a.png"]}
    picture = save_picture(tmp_path / "a.png")
    companions_of(job, [row], dataset={"system": "Be kind."})

    processor = AutoProcessor.from_pretrained(tmp_path / "export")
    text = processor.apply_chat_template(row["messages"])
    ids = processor(text=[text], images=[[str(picture)]], add_special_tokens=False)["input_ids"][0]
    assert ("Be kind." in text, ids) == (
        True,
        job.prepare(dataset={"system": "Be kind."}).train[0][0].input_ids.tolist(),
    )


@pytest.mark.parametrize("style", ["chatml", "gemma"])
def test_a_second_stage_keeps_the_prompt_or_replaces_it(tmp_path, style):
    job = DataJob(tmp_path, **STYLES[style])
    _, first, _ = companions_of(job, [ROW], dataset={"system": SYSTEM})
    shutil.copytree(tmp_path / "export", job.model, dirs_exist_ok=True)

    assert assert_serves_as_trained(job, [ROW, OWN]).chat_template == first.chat_template
    second = assert_serves_as_trained(job, [ROW, OWN], dataset={"system": "Be kind."})
    _, direct, _ = companions_of(DataJob(tmp_path / "direct", **STYLES[style]), [ROW], dataset={"system": "Be kind."})
    assert second.chat_template == direct.chat_template


@pytest.mark.parametrize(
    ("other_row", "other_system", "travels"),
    [(OWN, "Be kind.", True), (OWN, "Be rude.", False), (OWN, None, False), ({"text": "Plain"}, None, True)],
)
def test_a_mix_has_one_only_if_its_chats_agree(tmp_path, other_row, other_system, travels):
    (tmp_path / "other.jsonl").write_text(jsonl([other_row]))
    mix = [{"uri": str(tmp_path / "rows.jsonl"), "system": "Be kind."}]
    mix.append({"uri": str(tmp_path / "other.jsonl"), "system": other_system})
    companions, tokenizer, _ = companions_of(DataJob(tmp_path), [ROW], dataset={"uri": None, "mix": mix})

    assert ("Be kind." in served(tokenizer, ROW), has_system_prompt(companions.changed)) == (travels, travels)


@pytest.mark.slow
def test_the_card_gives_it(tmp_path):
    job = TinyJob.create(tmp_path, dataset={"system": "Be `kind`."}, training={"maxSteps": 1})
    job.train()

    assert (
        "**System prompt:** `` Be `kind`. ``. The chat template adds it" in (job.output / "model/README.md").read_text()
    )
