"""The chat templates that the two tools know by name, and where the same format is published."""

import re
from dataclasses import dataclass

from finetune_cli.recipes.sorting import Section

_QWEN = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_SMOLLM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face."
ALPACA_NOTE = "Stanford's prompt has no line break after '### Response:'"
_THOUGHT = "what a server writes of an empty <think> block is not trained here"


@dataclass(frozen=True)
class NamedTemplate:
    source: str
    """The value for model.chatTemplate."""
    own: str | None = None
    """Matches the names of the hub's models that have this template already. They keep their own."""
    system: str | None = None
    """The system prompt that the tool gives to a chat without one."""
    note: str = ""


_LLAMA_3 = NamedTemplate("hf://NousResearch/Meta-Llama-3-8B-Instruct", r"Meta-Llama-3-\d+B-Instruct")
_QWEN_3 = NamedTemplate("hf://Qwen/Qwen3-8B", r"Qwen3-[\d.]+B(-A\d+B)?", note=_THOUGHT)
_QWEN_3_5 = NamedTemplate("hf://Qwen/Qwen3.5-9B", r"Qwen3\.5-\d+B(-A\d+B)?", note=_THOUGHT)
_QWEN_VL = NamedTemplate("hf://Qwen/Qwen2.5-VL-7B-Instruct", r"Qwen2(\.5)?-VL-\d+B-Instruct")
_DEEPSEEK_3 = NamedTemplate("hf://deepseek-ai/DeepSeek-V3", r"DeepSeek-V3")
_GEMMA = NamedTemplate("hf://google/gemma-2-9b-it", r"gemma(-2|-1\.1)?-\d+b-it")
_GEMMA_3 = NamedTemplate("hf://google/gemma-3-4b-it", r"gemma-3-\d+[bm]-it")

AXOLOTL = {
    "chatml": NamedTemplate("chatml"),
    "llama3": _LLAMA_3,
    "qwen_25": NamedTemplate("hf://Qwen/Qwen2.5-7B-Instruct", r"Qwen2\.5-[\d.]+B-Instruct"),
    "qwen3": _QWEN_3,
    "qwen3_5": _QWEN_3_5,
    "qwen2_vl": _QWEN_VL,
    "gemma": _GEMMA,
    "gemma3": _GEMMA_3,
    "gemma3n": NamedTemplate("hf://google/gemma-3n-E2B-it", r"gemma-3n-E\dB-it"),
    "gemma4": NamedTemplate("hf://google/gemma-4-31B-it", r"gemma-4-\w+(-A\d+B)?-it"),
    "gemma4_unified": NamedTemplate("hf://google/gemma-4-12B-it", r"gemma-4-12B-it"),
    "cohere": NamedTemplate("hf://CohereLabs/aya-expanse-8b", r"aya-expanse-\d+b"),
    "deepseek_v2": NamedTemplate("hf://deepseek-ai/DeepSeek-V2.5", r"DeepSeek-V2\.5"),
    "deepseek_v3": _DEEPSEEK_3,
    "falcon_h1": NamedTemplate("hf://tiiuae/Falcon-H1-7B-Instruct", r"Falcon-H1-[\d.]+B(-Deep)?-Instruct"),
}
LLAMA_FACTORY = {
    "alpaca": NamedTemplate("alpaca", note=f"{ALPACA_NOTE}, and a row with an input gets its second prompt"),
    "chatml": NamedTemplate("chatml"),
    "llama3": _LLAMA_3,
    "qwen": NamedTemplate("chatml", r"Qwen2(\.5)?(-Coder)?-[\d.]+B-Instruct", _QWEN),
    "qwen3": _QWEN_3,
    "qwen3_nothink": NamedTemplate("chatml", r"Qwen3-\d+B(-A\d+B)?-Instruct-2507"),
    "qwen3_5": _QWEN_3_5,
    "qwen2_vl": _QWEN_VL,
    "qwen3_5_nothink": NamedTemplate("chatml"),
    "qwen3_vl": NamedTemplate("hf://Qwen/Qwen3-VL-4B-Thinking", r"Qwen3-VL-\d+B(-A\d+B)?-Thinking", note=_THOUGHT),
    "qwen3_vl_nothink": NamedTemplate("hf://Qwen/Qwen3-VL-4B-Instruct", r"Qwen3-VL-\d+B(-A\d+B)?-Instruct"),
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA_3,
    "deepseek3": _DEEPSEEK_3,
    "smollm": NamedTemplate("chatml"),
    "smollm2": NamedTemplate("chatml", r"SmolLM2-[\d.]+[MB]-Instruct", _SMOLLM),
}


def carry_template(section: Section, key: str, known: dict[str, NamedTemplate]) -> NamedTemplate | None:
    template = known.get(section.get(key, str, ""))
    model = section.conversion.value("model.uri") or ""
    if template is None:
        section.refuse(key, "no template has this name here; set model.chatTemplate, or use the model's own")
    elif template.own and re.fullmatch(rf"hf://[^/]+/(?:{template.own})", model):
        section.implied(key, "; ".join(filter(None, ["the model's own template", template.note])))
    else:
        section.carry(key, "model.chatTemplate", template.source, template.note)
    return template
