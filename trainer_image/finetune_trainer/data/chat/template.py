"""A chat template, run unmodified, and what trial renderings show about how it ends turns and takes tool calls."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.chats import Chat, Message
from finetune_trainer.data.tokenizer import Tokenizer, shared_length

MARK = "Zq7marker"
"""Text that no template writes itself, and that no filter changes."""

_QUESTION: Message = {"role": "user", "content": "Question"}
_MARKED_ANSWER: Message = {"role": "assistant", "content": MARK}


class TemplateRefusal(BadRow):
    """The template raised an error on this chat."""


@dataclass(frozen=True)
class TurnEnd:
    token: str
    """The token with which the model ends its turn."""
    after: str | None
    """What the template writes after that token; None when it does not write the token at all."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # Not at the top: transformers looks for torch when it is imported, and `hide_torch` must come first.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.tokenizer = tokenizer
        self._render = render_jinja_template
        self._variables = dict(tokenizer.stock.special_tokens_map)
        self.turn_end = self._find_turn_end()

    def render(self, messages: list[Message], chat: Chat, *, prompt: bool = False) -> str:
        """`chat` gives the tools and options. With `prompt`, as a server renders it to ask for the next turn."""
        try:
            rendered, _ = self._render(
                [messages],
                tools=chat.tools,
                chat_template=self.tokenizer.stock.get_chat_template(tools=chat.tools),
                add_generation_prompt=prompt,
                **self._variables | chat.options,
            )
        except Exception as error:  # A template is a program, and fails in any way that Python can.
            raise TemplateRefusal(f"the chat template refuses it: {error!s:.200}") from error
        return str(rendered[0])

    def adapt(self, message: Message) -> Message:
        """A message with tool calls in the form that this template reads."""
        return _with_call_form(message, *self._call_form) if "tool_calls" in message else message

    def _find_turn_end(self) -> TurnEnd:
        chat = Chat([_QUESTION, _MARKED_ANSWER], None, {})
        try:
            _, mark, tail = self.render(chat.messages, chat).rpartition(MARK)
        except TemplateRefusal as error:
            raise _unusable(f"fails on a plain question and answer ({error.__cause__!s:.200})") from error
        if not mark:
            raise _unusable("does not write the assistant's text, so there is nothing to train")
        try:
            between = self.render([*chat.messages, _QUESTION], chat).rpartition(MARK)[2]
        except TemplateRefusal:
            between = tail
        # Some templates close the whole text with a token of its own, which is not the end of a turn.
        written = self.tokenizer.added_in(tail[: shared_length(tail, between)]) or self.tokenizer.added_in(tail)
        if written:
            token = next((token for token in written if token in self.tokenizer.known_stops), written[-1])
            return TurnEnd(token, tail.partition(token)[2])
        # GLM has no end token: the model stops by opening the user's turn.
        opening = [token for token in self.tokenizer.known_stops if between.lstrip().startswith(token)]
        if not opening and not self.tokenizer.stock.eos_token:
            raise _unusable("ends the assistant's turn with no token, and the tokenizer has no eos_token")
        return TurnEnd(opening[0] if opening else self.tokenizer.stock.eos_token, None)

    @cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether arguments must be a string, and what stands for no content."""
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
        tool = {"type": "function", "function": {"name": "look", "description": "Look", "parameters": parameters}}
        call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"city": MARK}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        for form in product((False, True), ("", None)):
            try:
                text = self.render([_QUESTION, _with_call_form(answer, *form)], Chat([], [tool], {}))
            except TemplateRefusal:
                continue
            if MARK in text and "{'city'" not in text and '\\"city' not in text:
                return form
        return False, ""


def _with_call_form(message: Message, as_string: bool, no_content: str | None) -> Message:
    def converted(arguments: Any) -> Any:
        if isinstance(arguments, str) == as_string:
            return arguments
        return to_json(arguments) if as_string else parse_json(arguments)

    calls = [
        call | {"function": call["function"] | {"arguments": converted(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or no_content, "tool_calls": calls}


def _unusable(problem: str) -> JobError:
    return JobError(Reason.MODEL_UNSUPPORTED, f"the chat template {problem}; give another", "spec.model.chatTemplate")
