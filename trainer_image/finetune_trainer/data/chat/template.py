"""Runs a chat template unmodified, and renders probe chats to find out what it writes and how it ends turns."""

import re
from functools import cached_property
from itertools import product
from typing import Any

from finetune_trainer.data.chat.limits import MAX_CHARACTERS, unusable_template, within_limits
from finetune_trainer.data.chat.token_spans import common_prefix_length
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import Message
from finetune_trainer.data.tokenizer import Tokenizer, any_of

MARK = "Zq7marker"
"""The placeholder for a message's text in probes. No template writes it, and `trim` and `tojson` leave it alone."""

ALPACA_HEADER = "### Response:"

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
"""The renderer's own argument names. A row's `chat_template_kwargs` may set only the template's variables."""
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_QUESTION: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": "assistant", "content": "Answer"}
_MARKED_ANSWER: Message = {"role": "assistant", "content": MARK}
_RESULT: Message = {"role": "tool", "content": "Result", "tool_call_id": "call00000"}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_TOOL = {"type": "function", "function": {"name": "look", "description": "Look", "parameters": _PARAMETERS}}


class TemplateRefusal(BadRow):
    """The template raised an error on this chat, or wrote it in a way that cannot be trained."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # transformers takes seconds to import, which a job whose data is already prepared need not spend.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.tokenizer = tokenizer
        self._render_jinja = render_jinja_template
        # The renderer copies every variable on every call, so it gets only those that the template names.
        named = str(tokenizer.stock.chat_template)
        self._special_tokens = {name: t for name, t in tokenizer.stock.special_tokens_map.items() if name in named}
        self._takes_parts = False
        if MARK not in self._try_render([_QUESTION, _MARKED_ANSWER]):
            # Templates of vision-language models may accept a message only as a list of typed parts.
            self._takes_parts = True
            self._takes_parts = MARK in self._try_render([_QUESTION, _MARKED_ANSWER])
        self.turn_openers: set[str] = set()
        """The end tokens that the template writes as the start of the next turn, as GLM's does."""
        self.end_token = self._find_end_token()
        """The token with which the model ends a plain answer."""
        self.call_end_token = self._find_call_end_token()
        self.stops = any_of([*tokenizer.known_stops, self.end_token, self.call_end_token])
        """A pattern that matches every token at which a server stops generating."""

    def render(self, messages: list[Message], chat: Chat, *, prompt: bool = False) -> str:
        """Renders `messages` with the tools and options of `chat`. With `prompt`, it adds the generation prompt."""
        options = {name: value for name, value in chat.options.items() if name not in _RESERVED_OPTIONS}
        if chat.has_images:
            messages = [with_image_parts(m) if IMAGE_MARK in (m["content"] or "") else m for m in messages]
        if self._takes_parts:
            messages = [m if isinstance(m["content"], list) else _with_text_part(m) for m in messages]
        variables = self._special_tokens | options

        def run() -> Any:
            try:
                source = self.tokenizer.stock.get_chat_template(tools=chat.tools)
                # `apply_chat_template` would drop a `content` of None, and take some options for its own arguments.
                return self._render_jinja(
                    [messages], tools=chat.tools, chat_template=source, add_generation_prompt=prompt, **variables
                )
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and fails in any way that Python can.
                advice = "; for tools it may need another, in spec.model.chatTemplate" if chat.tools else ""
                raise TemplateRefusal(f"the chat template refuses it: {error!s:.200}{advice}") from error

        (text,), _ = within_limits(run)
        if len(text) > MAX_CHARACTERS:
            raise unusable_template(f"writes more than {MAX_CHARACTERS:,} characters for one chat")
        return str(text)

    def adapt(self, message: Message) -> Message:
        """Returns the message with its reasoning and tool calls in the form that this template reads."""
        if message["role"] != "assistant":
            return message
        reasoning, answer = split_reasoning(message["content"])
        if reasoning and "reasoning_content" not in message and self._writes_think_tags:
            message = message | {"reasoning_content": reasoning, "content": answer}
        return _with_call_form(message, *self._tool_call_form) if "tool_calls" in message else message

    def messages_of(self, chat: Chat) -> list[Message]:
        return chat.with_input_apart() if chat.input and self.is_alpaca else chat.messages

    @cached_property
    def is_alpaca(self) -> bool:
        """Whether this is the template named alpaca. It is probed, since a second stage finds it in its model."""
        prompt = self._try_render([_QUESTION | {"input": MARK}], prompt=True)
        return prompt.endswith(f"### Input:\n{MARK}\n\n{ALPACA_HEADER}")

    @cached_property
    def written_tokens(self) -> list[str]:
        """The added tokens that the template writes around a plain question and answer."""
        return self.tokenizer.added_in(self._try_render([_QUESTION, _MARKED_ANSWER]))

    @cached_property
    def turn_marks(self) -> tuple[str, ...]:
        """The tags with which the template opens a chat, such as <|im_start|> or [INST]."""
        bos = self.tokenizer.stock.bos_token or ""
        chats = ([_QUESTION], [{"role": "system", "content": MARK}, _QUESTION])
        texts = [self._try_render(messages, prompt=True) for messages in chats]
        openings = (_TAG.match(text.removeprefix(bos).lstrip()) or _TAG.match(text) for text in texts)
        before_question = _TAG.findall(self._try_render([_QUESTION | {"content": MARK}]).partition(MARK)[0])
        marks = {found[0] for found in openings if found} | set(before_question)
        return tuple(mark for mark in marks if not self.stops.fullmatch(mark) or mark in self.turn_openers)

    @cached_property
    def answer_header(self) -> str:
        """What the template writes between a question's end token and the answer."""
        question = _QUESTION | {"content": MARK}
        prompt = self._try_render([question], prompt=True).rpartition(MARK)[2]
        finished = self._try_render([question, _ANSWER]).rpartition(MARK)[2]
        return self.stops.split(prompt[: common_prefix_length(prompt, finished)])[-1].partition("<think>")[0]

    @cached_property
    def answer_frame(self) -> tuple[str, str]:
        """What a model must generate before and after the text of a plain answer, such as gpt-oss's channel header."""
        prompt, finished = self._try_render([_QUESTION], prompt=True), self._try_render([_QUESTION, _MARKED_ANSWER])
        opening, _, closing = finished.rpartition(MARK)
        opening = opening[len(prompt) :] if opening.startswith(prompt) else ""
        return opening.strip(), self.stops.split(closing)[0].strip()

    @cached_property
    def writes_bos(self) -> bool:
        bos = self.tokenizer.stock.bos_token
        return bool(bos) and self._try_render([_QUESTION], prompt=True).startswith(bos)

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """A pattern that matches the tokens that mark turns, even if the tokenizer does not call them special.

        DeepSeek's tokenizer does not, for example.
        """
        tokens = self.tokenizer.control_tokens | {*self.written_tokens, self.end_token, self.call_end_token}
        return any_of(tokens - {"<think>", "</think>"})

    @cached_property
    def dropped_roles(self) -> set[str]:
        """The roles whose text the template accepts and leaves out."""
        probes = {
            "system": self._try_render([{"role": "system", "content": MARK}, _QUESTION], prompt=True),
            "tool": self._try_render([_QUESTION, self._calls("Oslo"), _RESULT | {"content": MARK}], _TOOL, prompt=True),
        }
        return {role for role, text in probes.items() if text and MARK not in text}

    @cached_property
    def writes_tools(self) -> bool:
        tool = _TOOL | {"function": {"name": MARK, "description": "Look", "parameters": _PARAMETERS}}
        return MARK in self._try_render([_QUESTION], tool, prompt=True)

    @cached_property
    def drops_calls(self) -> bool:
        text = self._try_render([_QUESTION, self._calls(MARK)], _TOOL)
        return bool(text) and MARK not in text

    @cached_property
    def writes_speaker_names(self) -> bool:
        return MARK in self._try_render([_QUESTION | {"name": MARK}, _ANSWER | {"name": MARK}])

    @cached_property
    def takes_one_call_a_turn(self) -> bool:
        one, two = (self._try_render([_QUESTION, self._calls(*[MARK] * count)], _TOOL) for count in (1, 2))
        return MARK in one and two.count(MARK) <= one.count(MARK)

    @cached_property
    def reads_call_ids(self) -> bool:
        call = self._calls("Oslo")
        anonymous = call | {"tool_calls": [{"type": "function", "function": call["tool_calls"][0]["function"]}]}
        with_ids = self._try_render([_QUESTION, call, _RESULT], _TOOL)
        return with_ids != self._try_render([_QUESTION, anonymous, {"role": "tool", "content": "Result"}], _TOOL)

    def _try_render(self, messages: list[Message], tool: dict[str, Any] | None = None, *, prompt: bool = False) -> str:
        """Renders a probe chat. Returns an empty string if the template refuses it."""
        try:
            return self.render(messages, Chat(messages, [tool] if tool else None, {}), prompt=prompt)
        except TemplateRefusal:
            return ""

    def _find_end_token(self) -> str:
        chat = Chat([_QUESTION, _MARKED_ANSWER], None, {})
        try:
            text = self.render(chat.messages, chat)
        except TemplateRefusal as error:
            raise unusable_template(f"fails on a plain question and answer ({error.__cause__!s:.200})") from error
        _, mark, tail = text.rpartition(MARK)
        if not mark:
            raise unusable_template("does not write the assistant's text, so there is nothing to train")
        # `tail` follows an answer that ends the chat, and `between` follows one that has a next question.
        between = (self._try_render([*chat.messages, _QUESTION]) or text).rpartition(MARK)[2]
        # Some templates close the whole text with a token of its own, which is not the end of a turn.
        shared = tail[: common_prefix_length(tail, between)]
        if written := self.tokenizer.added_in(shared) or self.tokenizer.added_in(tail):
            # If the tail names the assistant, it already holds the next turn's header, so the end token comes first.
            last = written[0] if "assistant" in tail else written[-1]
            return next((token for token in written if token in self.tokenizer.known_stops), last)
        # GLM has no end token: the model stops by opening the user's turn.
        if token := self._turn_opener(between) or self.tokenizer.stock.eos_token:
            return str(token)
        raise unusable_template("ends the assistant's turn with no token, and the tokenizer has no eos_token")

    def _find_call_end_token(self) -> str:
        """Returns the token that ends a turn of tool calls.

        gpt-oss has a separate token for this, and GLM ends the turn by opening the tool's turn.
        """
        alone = self._try_render([_QUESTION, self._calls(MARK)], _TOOL)
        tail = alone.rpartition(MARK)[2] if MARK in alone else ""
        written = self.tokenizer.added_in(tail)
        if stop := next((token for token in written if token in (self.end_token, *self.tokenizer.known_stops)), None):
            return stop
        answered = self._try_render([_QUESTION, self._calls(MARK), _RESULT], _TOOL)
        if stop := self._turn_opener(answered[common_prefix_length(alone, answered) :]):
            return stop
        if not written or not tail.rstrip().endswith(written[-1]):
            return self.end_token
        # A token that also appears between two calls only closes a call. Stopping there would lose the next call.
        between_calls = self._try_render([_QUESTION, self._calls(MARK, MARK)], _TOOL).split(MARK)[1:-1]
        return self.end_token if any(written[-1] in text for text in between_calls) else written[-1]

    def _turn_opener(self, next_turn: str) -> str | None:
        """Returns the stop token that opens `next_turn`, if there is one, and adds it to `turn_openers`."""
        token = next((token for token in self.tokenizer.known_stops if next_turn.lstrip().startswith(token)), None)
        if token:
            self.turn_openers.add(token)
        return token

    def _calls(self, *cities: str) -> Message:
        return _with_call_form(_calling(*cities), *self._tool_call_form)

    @cached_property
    def _writes_think_tags(self) -> bool:
        """Whether the template writes <think> tags itself. An answer's own tags would then come out doubled."""
        reasoned = self._try_render([_QUESTION, _ANSWER | {"reasoning_content": MARK}])
        return MARK in reasoned and "</think>" in self._try_render([_QUESTION, _MARKED_ANSWER])

    @cached_property
    def _tool_call_form(self) -> tuple[bool, str | None]:
        """Whether the template wants arguments as a JSON string, and an empty content as "" or None."""
        for form in product((False, True), ("", None)):
            text = self._try_render([_QUESTION, _with_call_form(_calling(MARK), *form)], _TOOL)
            printed_as_python, encoded_twice = "{'city'" in text, '\\"city' in text
            if MARK in text and not printed_as_python and not encoded_twice:
                return form
        return False, ""


def _with_text_part(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def with_image_parts(message: Message) -> Message:
    parts: list[dict[str, str]] = []
    for text in message["content"].split(IMAGE_MARK):
        parts += [{"type": "text", "text": text}, {"type": "image"}]
    return message | {"content": [part for part in parts[:-1] if part.get("text") != ""]}


def split_reasoning(content: str) -> tuple[str, str]:
    """Splits an answer into the reasoning in its <think> tags and the rest."""
    reasoning, tag, answer = content.partition("</think>")
    if not tag:
        return "", content
    return reasoning.lstrip().removeprefix("<think>").strip("\n"), answer.lstrip("\n")


def _calling(*cities: str) -> Message:
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": "look", "arguments": {"city": city}}}
        for number, city in enumerate(cities)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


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
