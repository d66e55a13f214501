"""A chat template, run unmodified, and how it ends turns and takes tool calls, found by rendering probes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.chat.token_spans import shared_length
from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.chats import Chat, Message, split_reasoning
from finetune_trainer.data.tokenizer import Tokenizer

MARK = "Zq7marker"
"""Stands for a message's text in probes. No template writes it itself, and `trim` and `tojson` leave it alone."""

_RESERVED_OPTIONS = frozenset(
    {
        "conversations",
        "messages",
        "tools",
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "return_assistant_tokens_mask",
    }
)
"""Names that the renderer takes for itself. A row's `chat_template_kwargs` may set only the template's variables."""
_QUESTION: Message = {"role": "user", "content": "Question"}
_MARKED_ANSWER: Message = {"role": "assistant", "content": MARK}
_MARKED_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"city": MARK}}}],
}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_TOOL = {"type": "function", "function": {"name": "look", "description": "Look", "parameters": _PARAMETERS}}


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
        self.tokenizer = tokenizer
        self._special_tokens = dict(tokenizer.stock.special_tokens_map)
        self.turn_end = self._find_turn_end()

    def render(self, messages: list[Message], chat: Chat, *, prompt: bool = False) -> str:
        """`chat` gives the tools and options. With `prompt`, as a server renders it to ask for the next turn."""
        # transformers takes seconds to import, which a job whose data is already prepared need not spend.
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {name: value for name, value in chat.options.items() if name not in _RESERVED_OPTIONS}
        try:
            # `apply_chat_template` would drop a `content` of None, and take some options for its own arguments.
            (text,), _ = render_jinja_template(
                [messages],
                tools=chat.tools,
                chat_template=self.tokenizer.stock.get_chat_template(tools=chat.tools),
                add_generation_prompt=prompt,
                **self._special_tokens | options,
            )
            return str(text)
        except Exception as error:  # A template is a program, and fails in any way that Python can.
            advice = "; for tools it may need another, in spec.model.chatTemplate" if chat.tools else ""
            raise TemplateRefusal(f"the chat template refuses it: {error!s:.200}{advice}") from error

    def adapt(self, message: Message) -> Message:
        """A message with its reasoning and tool calls in the form that this template reads."""
        if message["role"] != "assistant":
            return message
        reasoning, answer = split_reasoning(message["content"])
        if reasoning and "reasoning_content" not in message and self._writes_think_tags:
            message = message | {"reasoning_content": reasoning, "content": answer}
        return _with_call_form(message, *self._tool_call_form) if "tool_calls" in message else message

    @cached_property
    def call_end_token(self) -> str:
        """The token to add after a tool call that the template does not end. In GLM it opens the tool's turn."""
        call = _with_call_form(_MARKED_CALL, *self._tool_call_form)
        alone = self._try_render([_QUESTION, call], [_TOOL]) or ""
        answered = self._try_render([_QUESTION, call, {"role": "tool", "content": "Result"}], [_TOOL]) or ""
        return self._leading_stop_token(answered[shared_length(alone, answered) :]) or self.turn_end.token

    def _try_render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str | None:
        try:
            return self.render(messages, Chat(messages, tools, {}))
        except TemplateRefusal:
            return None

    def _find_turn_end(self) -> TurnEnd:
        chat = Chat([_QUESTION, _MARKED_ANSWER], None, {})
        try:
            text = self.render(chat.messages, chat)
        except TemplateRefusal as error:
            raise _unusable(f"fails on a plain question and answer ({error.__cause__!s:.200})") from error
        _, mark, tail = text.rpartition(MARK)
        if not mark:
            raise _unusable("does not write the assistant's text, so there is nothing to train")
        # `tail` follows an answer that ends the chat, and `between` follows one that has a next question.
        between = (self._try_render([*chat.messages, _QUESTION]) or text).rpartition(MARK)[2]
        # Some templates close the whole text with a token of its own, which is not the end of a turn.
        shared = tail[: shared_length(tail, between)]
        if written := self.tokenizer.added_in(shared) or self.tokenizer.added_in(tail):
            # If the tail names the assistant, it already holds the next turn's header, so the end token comes first.
            guess = written[0] if "assistant" in tail else written[-1]
            token = next((token for token in written if token in self.tokenizer.known_stops), guess)
            return TurnEnd(token, tail.partition(token)[2])
        # GLM has no end token: the model stops by opening the user's turn.
        if token := self._leading_stop_token(between) or self.tokenizer.stock.eos_token:
            return TurnEnd(token, None)
        raise _unusable("ends the assistant's turn with no token, and the tokenizer has no eos_token")

    def _leading_stop_token(self, text: str) -> str | None:
        return next((token for token in self.tokenizer.known_stops if text.lstrip().startswith(token)), None)

    @cached_property
    def _writes_think_tags(self) -> bool:
        """Whether the template writes <think> tags itself. An answer's own tags would then come out doubled."""
        reasoned = self._try_render([_QUESTION, {"role": "assistant", "content": "Answer", "reasoning_content": MARK}])
        return MARK in (reasoned or "") and "</think>" in (self._try_render([_QUESTION, _MARKED_ANSWER]) or "")

    @cached_property
    def _tool_call_form(self) -> tuple[bool, str | None]:
        """Whether the template wants arguments as a JSON string, and an empty content as "" or None."""
        for form in product((False, True), ("", None)):
            text = self._try_render([_QUESTION, _with_call_form(_MARKED_CALL, *form)], [_TOOL]) or ""
            printed_as_python, encoded_twice = "{'city'" in text, '\\"city' in text
            if MARK in text and not printed_as_python and not encoded_twice:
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
