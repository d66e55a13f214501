"""Puts dataset.system into a chat template, as the system turn of every chat that has none of its own.

A few lines go before the template's own text, which stays as it is. They change `messages` as training did.
"""

import re
from collections.abc import Mapping
from typing import Any

from finetune_trainer.data.chat.template import MARK

_OPENING = "{#- The system prompt that this model was trained with, for chats that have none. #}\n"
_CLOSING = "{#- The model's own template follows. #}\n"
_PRELUDE = re.compile(f"{re.escape(_OPENING)}.*?^{re.escape(_CLOSING)}", re.DOTALL | re.MULTILINE)
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})

# None of these loops over a message's content, since vLLM would then send lists of parts to a template for text.
_AS_TURN = """\
{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': CONTENT}] + messages %}
{%- endif %}
"""
_IN_FIRST_QUESTION = """\
{%- if messages and messages[0]['role'] in ['system', 'developer'] %}
    {%- set trained_system = messages[0]['content'] %}
    {%- if trained_system is not string %}
        {%- set trained_system = trained_system | map(attribute='text') | join %}
    {%- endif %}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- if trained_system and messages and messages[0]['role'] == 'user' %}
    {%- set asked = messages[0]['content'] %}
    {%- if asked is string %}
        {%- set asked = trained_system + '\\n\\n' + asked %}
    {%- elif asked and asked[0]['type'] == 'text' %}
        {%- set asked = [{'type': 'text', 'text': trained_system + '\\n\\n' + asked[0]['text']}] + asked[1:] %}
    {%- else %}
        {%- set asked = [{'type': 'text', 'text': trained_system + '\\n\\n'}] + asked %}
    {%- endif %}
    {%- set messages = [{'role': 'user', 'content': asked}] + messages[1:] %}
{%- elif trained_system %}
    {%- set messages = [{'role': 'user', 'content': CONTENT}] + messages %}
{%- endif %}
"""
"""The prelude for a template without a system role.

It also moves a chat's own system turn into the first user turn, as training did.
"""
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Look", "parameters": {"type": "object", "properties": {}}},
}


def with_system_prompt(template: str, system: str, tokenizer: Any, *, for_tools: bool = False) -> str:
    """Returns the template with a prelude that inserts `system`, replacing any prelude from an earlier stage.

    `tokenizer` gives the template's special tokens.
    """
    template = without_system_prompt(template)
    parts = requires_content_parts(template, tokenizer, for_tools=for_tools)
    probe = [("system", MARK), ("user", "Question")]
    has_role = MARK in _rendered(template, tokenizer, probe, parts=parts, for_tools=for_tools)
    content = "[{'type': 'text', 'text': trained_system}]" if parts else "trained_system"
    steps = (_AS_TURN if has_role else _IN_FIRST_QUESTION).replace("CONTENT", content)
    return f'{_OPENING}{{%- set trained_system = "{system.translate(_ESCAPES)}" %}}\n{steps}{_CLOSING}{template}'


def without_system_prompt(template: str) -> str:
    prelude = _PRELUDE.match(template)
    return template[prelude.end() :] if prelude else template


def has_system_prompt(files: Mapping[str, bytes | None]) -> bool:
    """Returns whether a template among these files has the prelude, either in its own file or inside JSON."""
    return any(_OPENING.strip().encode() in content for content in files.values() if content)


def requires_content_parts(template: str, tokenizer: Any, *, for_tools: bool = False) -> bool:
    """Returns whether the template accepts content only as a list of typed parts, as some multimodal ones do."""
    probe = [("user", "Question"), ("assistant", MARK)]
    as_text, as_parts = (_rendered(template, tokenizer, probe, parts=p, for_tools=for_tools) for p in (False, True))
    return MARK in as_parts and MARK not in as_text


def _rendered(template: str, tokenizer: Any, turns: list[tuple[str, str]], *, parts: bool, for_tools: bool) -> str:
    """Returns the chat as text, or an empty string if the template refuses it."""
    messages = [{"role": role, "content": [{"type": "text", "text": text}] if parts else text} for role, text in turns]
    options = {"add_generation_prompt": turns[-1][0] == "user", "tools": [_PROBE_TOOL] if for_tools else None}
    try:
        return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
    except Exception:  # A template is a program, and refuses in any way that Python can.
        return ""
