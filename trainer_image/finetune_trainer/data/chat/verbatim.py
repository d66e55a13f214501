"""Joins a prompt and an answer without the chat template, if they are already templated or are parts of one text."""

import re

from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.chats import Chat

_COMMON_TURN_MARK = re.compile(
    r"(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|\[INST\]"
    r"|<\|(system|user)\|>)(?=.*(<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|\[/INST\]|<\|assistant\|>)"
    r"\s*(<\S{1,60}\s*)?\Z)",
    re.DOTALL,
)


def is_verbatim(chat: Chat, template: ChatTemplate) -> bool:
    """Returns whether to train the chat without the template. Raises BadRow for templated text that cannot be used."""
    turns = [message for message in chat.messages if message["role"] != "system"]
    opening = turns[0]["content"].lstrip(f" \n{IMAGE_MARK}") if turns else ""
    if not opening.startswith(("<", "[")):
        return chat.is_verbatim
    if _is_templated(opening, template):
        has_only_text = all(turn.keys() <= {"role", "content", "weight"} for turn in turns)
        is_exchange = [turn["role"] for turn in turns] == ["user", "assistant"] and chat.messages[-2:] == turns
        if not (is_exchange and has_only_text) or chat.has_images:
            raise BadRow("a message holds the chat template's turn marks already; give each turn's own text alone")
        return True
    if (found := _COMMON_TURN_MARK.match(opening)) and found[2] not in template.turn_marks:
        raise BadRow(
            f"its prompt is written in another model's chat template ({found[2]}); give each turn's own text, "
            "or set spec.model.chatTemplate to that template"
        )
    return chat.is_verbatim


def joined(prompt: str, answer: str, template: ChatTemplate) -> tuple[str, int, str]:
    """Returns the joined text, the offset of its answer, and the token that it ends with."""
    stock = template.tokenizer.stock
    end_token = stock.eos_token or template.end_token
    needs_bos = template.tokenizer.adds_bos
    if _is_templated(prompt.lstrip(), template):
        prompt, answer = _with_one_header(prompt.lstrip(), answer, template)
        end_token, needs_bos = template.end_token, template.writes_bos
    if stop := template.stops.search(answer):
        end_token = stop[0]
        if template.stops.sub("", answer[stop.end() :]).strip():
            raise BadRow(f"its answer continues after {end_token}, at which a server stops; give the turns as messages")
        answer = answer[: stop.start()]
    if needs_bos and not prompt.startswith(stock.bos_token):
        prompt = stock.bos_token + prompt
    return prompt + answer + end_token, len(prompt), end_token


def _is_templated(text: str, template: ChatTemplate) -> bool:
    """Returns whether the text is already in this chat template.

    A question may merely be about a turn marker, so the text must also contain the answer's header or end with a
    complete turn.
    """
    rest = text.removeprefix(template.tokenizer.stock.bos_token or "").lstrip()
    header = template.answer_header.strip()
    if not any(own.startswith(template.turn_marks) for own in (text, rest)) or (header and rest.startswith(header)):
        return False
    *turns, after_last_turn = template.stops.split(rest)
    return bool(header and header in rest) or bool(turns and not after_last_turn.strip())


def _with_one_header(prompt: str, answer: str, template: ChatTemplate) -> tuple[str, str]:
    """Datasets put the answer's header at the end of the prompt, or at the start of the answer, or nowhere."""
    header = template.answer_header
    name, space = header.strip(), header.removeprefix(header.rstrip())
    if name and prompt.rstrip().endswith(name):
        return prompt.rstrip() + space, answer.removeprefix(space)
    last_stop = [*template.stops.finditer(prompt)][-1:]
    if name and (answer.lstrip().startswith(name) or (last_stop and not prompt[last_stop[0].end() :].strip())):
        return prompt.rstrip() + header, answer.lstrip().removeprefix(name).removeprefix(space)
    return prompt, answer
