"""Finds the trained spans of a chat: each rendered answer, from the end of its prompt to its stop token."""

from dataclasses import dataclass, field

from finetune_trainer.data.chat import coverage, verbatim
from finetune_trainer.data.chat.history import WINDOW_MESSAGES, History, NeedsWholeHistory, SlidingHistory
from finetune_trainer.data.chat.repairs import fit_to_template, repaired_versions
from finetune_trainer.data.chat.template import ChatTemplate, TemplateRefusal, split_reasoning
from finetune_trainer.data.chat.token_spans import Spans
from finetune_trainer.data.chat.turns import Turn, render_turn, trained_spans
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import MARKED, Message


@dataclass(slots=True)
class Passage:
    """The text of one example."""

    text: str
    spans: Spans
    """The character ranges that are trained. Each answer's last range includes its end token."""
    images: int = 0
    """How many of the chat's images come before its last answer."""


@dataclass(slots=True)
class RenderedChat:
    passages: list[Passage] = field(default_factory=list)
    notes: RowNotes = field(default_factory=RowNotes)
    end_tokens: set[str] = field(default_factory=set)
    extends_prompts: bool = True
    """Whether every rendered turn starts with its generation prompt."""
    omitted: list[str] = field(default_factory=list)
    """The texts that may be missing from the passages for a known reason."""
    messages: list[Message] = field(default_factory=list)
    """The chat's messages after any repairs."""
    answers: list[int] = field(default_factory=list)
    """The indices of those messages that are trained."""
    is_verbatim: bool = False
    verbatim_start: int = 0
    """The offset of the answer in the only passage of a verbatim chat."""


def render_chat(chat: Chat, template: ChatTemplate, max_length: int, *, may_be_verbatim: bool = True) -> RenderedChat:
    """Renders the chat as given or, if the template refuses it, with the fewest repairs that the template accepts."""
    if may_be_verbatim and verbatim.is_verbatim(chat, template):
        return _render_verbatim(chat, template)
    notes = RowNotes()
    refusals = []
    for messages, repairs in repaired_versions(fit_to_template(template.messages_of(chat), template, notes)):
        try:
            rendered = _render(messages, chat, template, max_length)
        except TemplateRefusal as refusal:
            refusals.append(refusal)
            continue
        rendered.notes.include(notes)
        for warning in repairs:
            rendered.notes.add(warning)
        rendered.omitted += coverage.known_omissions(chat.messages, rendered.notes)
        return rendered
    raise refusals[-1]


def render_prompt(rendered: RenderedChat, answer: int, chat: Chat, template: ChatTemplate) -> Passage:
    """Returns the text that a server would give the model to get the message with the index `answer`."""
    if rendered.is_verbatim:
        (passage,) = rendered.passages
        return Passage(passage.text[: rendered.verbatim_start], [])
    before = [for_template(message, template) for message in rendered.messages[:answer]]
    images = sum((message["content"] or "").count(IMAGE_MARK) for message in before) if chat.has_images else 0
    return Passage(template.render(before, chat, prompt=True), [], images)


def render_answer(rendered: RenderedChat, answer: int, chat: Chat, template: ChatTemplate) -> str:
    """Returns what the model should write for that message, without reasoning and without the end token.

    Each template has its own syntax for tool calls, so an answer with calls is taken from the rendered turn.
    """
    message = rendered.messages[answer]
    text = message["content"]
    if rendered.is_verbatim:
        (passage,) = rendered.passages
        text = passage.text[rendered.verbatim_start :].removesuffix(*rendered.end_tokens)
    elif "tool_calls" in message:
        before = [for_template(earlier, template) for earlier in rendered.messages[:answer]]
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        turn = render_turn(before, for_template(bare, template), chat, template)
        text = template.stops.split(turn.text[turn.start :])[0].strip()
    return split_reasoning(text)[1]


def for_template(message: Message, template: ChatTemplate) -> Message:
    return template.adapt({key: value for key, value in message.items() if key != MARKED})


def _render_verbatim(chat: Chat, template: ChatTemplate) -> RenderedChat:
    *system, prompt, answer = (message["content"] for message in chat.messages)
    rendered = RenderedChat(extends_prompts=False, messages=chat.messages, is_verbatim=True)
    if not answer.strip() or chat.messages[-1].get("weight") == 0:
        rendered.notes.add(RowWarning.EMPTY_ANSWER)
        return rendered
    text, start, end_token = verbatim.joined(prompt, answer, template)
    rendered.passages.append(Passage(text, [(start, len(text))]))
    rendered.verbatim_start = start
    rendered.answers.append(len(chat.messages) - 1)
    rendered.end_tokens.add(end_token)
    if not all(coverage.is_written(own, text) for own in system):
        rendered.notes.add(RowWarning.SYSTEM_NOT_ADDED)
        rendered.omitted += system
    return rendered


def _render(messages: list[Message], chat: Chat, template: ChatTemplate, max_length: int) -> RenderedChat:
    """Renders the messages. A long chat first tries a sliding window, since the whole history takes quadratic time."""
    if len(messages) > 2 * WINDOW_MESSAGES:
        try:
            return _ChatRenderer(chat, template, max_length, SlidingHistory(chat, template)).render(messages)
        except (NeedsWholeHistory, TemplateRefusal):
            pass  # Fall back to the whole history, which raises the refusal again if it is real.
    return _ChatRenderer(chat, template, max_length, History(chat, template)).render(messages)


class _ChatRenderer:
    def __init__(self, chat: Chat, template: ChatTemplate, max_length: int, history: History) -> None:
        self._history = history
        self._chat = chat
        self._template = template
        self._max_length = max_length
        self._count_tokens_from = max_length
        """The prompt length, in characters, from which tokens are counted to see whether `max_length` is reached."""
        self._result = RenderedChat()
        self._notes = self._result.notes

    def render(self, messages: list[Message]) -> RenderedChat:
        self._result.messages = messages
        last_answer = None
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                if not _has_content(message):
                    self._notes.add(RowWarning.EMPTY_ANSWER)
                elif turn := self._add_answer(message):
                    last_answer = index
                    self._result.answers.append(index)
                    if self._is_beyond_max_length(turn):
                        break
            self._history.append(for_template(message, self._template))
        if last_answer is not None:
            self._history.verify()
            self._note_context(messages, last_answer)
        # What follows the last answer cannot affect a trained token, or else lies beyond the length that is allowed.
        self._result.omitted += coverage.texts_of(messages[0 if last_answer is None else last_answer + 1 :])
        return self._result

    def _add_answer(self, message: Message) -> Turn | None:
        """Adds an answer to the passages and returns its turn, or None if the template writes nothing of it."""
        answer = for_template(message, self._template)
        turn = self._history.turn(answer)
        lost = self._lost_parts(answer, turn)
        if coverage.has_several_parts(answer):
            distinct = coverage.with_distinct_parts(answer)
            lost |= self._lost_parts(distinct, self._history.turn(distinct))
        if RowWarning.TOOL_CALLS_LOST in lost:
            lost.discard(RowWarning.ARGUMENTS_LOST)
        for warning in lost:
            self._notes.add(warning)
        if RowWarning.TOOL_CALLS_LOST in lost and not (answer["content"] or "").strip():
            return None
        if turn.differs_from_prompt:
            self._notes.add(RowWarning.PROMPT_DIFFERS)
        if turn.differs_from_prompt or turn.is_history_rewritten:
            self._result.extends_prompts = False
        end = self._end_turn(turn, has_calls="tool_calls" in answer)
        spans = [(turn.start, end)]
        if MARKED in message:
            marked = for_template(message | message[MARKED], self._template)
            spans = trained_spans(turn, end, self._history.turn(marked))
        self._add_to_passages(turn, spans, self._history.images)
        self._history.note_trained(answer, turn, end)
        return turn

    def _lost_parts(self, answer: Message, turn: Turn) -> set[RowWarning]:
        """Returns warnings for the parts of the answer that the template drops.

        A part that is written after a stop token could never be generated, so that raises TemplateRefusal.
        """
        stop = self._template.stops.search(turn.text, turn.start)
        lost = coverage.lost_from_answer(answer, turn.text[turn.start : stop.start() if stop else None])
        if stop and lost and lost != coverage.lost_from_answer(answer, turn.text[turn.start :]):
            raise TemplateRefusal(
                f"the chat template writes {stop[0]}, at which a server stops, inside the answer; "
                "set spec.model.chatTemplate, or remove that token from the model's eos_token_id"
            )
        return lost

    def _end_turn(self, turn: Turn, *, has_calls: bool) -> int:
        """Adds an end token if the template wrote none. Returns the position after the end token."""
        if stop := self._template.stops.search(turn.text, turn.start):
            self._result.end_tokens.add(stop[0])
            return stop.end()
        token = self._template.call_end_token if has_calls else self._template.end_token
        if token not in self._template.turn_openers:
            self._notes.add(RowWarning.END_TOKEN_ADDED)
        self._result.end_tokens.add(token)
        turn.text += token
        return len(turn.text)

    def _add_to_passages(self, turn: Turn, spans: Spans, images: int) -> None:
        """Extends the last passage with the turn, or starts a new one if the template has rewritten earlier turns."""
        passages = self._result.passages
        if passages:
            previous = passages[-1]
            trained_end = previous.spans[-1][1]
            if turn.start >= trained_end and turn.text.startswith(previous.text[:trained_end]):
                passages[-1] = Passage(turn.text, previous.spans + spans, images)
                return
        passages.append(Passage(turn.text, spans, images))

    def _is_beyond_max_length(self, turn: Turn) -> bool:
        if turn.start < self._count_tokens_from:
            return False
        tokenizer = self._template.tokenizer
        count = len(tokenizer.encode(tokenizer.prefix_with_tokens(turn.text[: turn.start], self._max_length)))
        self._count_tokens_from = turn.start * self._max_length // max(count, 1)
        return count > self._max_length

    def _note_context(self, messages: list[Message], last_answer: int) -> None:
        history, used = messages[:last_answer], messages[: last_answer + 1]
        written = "\n".join(passage.text for passage in self._result.passages)
        coverage.note_lost_context(history, self._chat, written, self._template, self._notes)
        coverage.note_unwritten_names(used, self._template, self._notes)
        coverage.note_control_tokens(used, self._chat, self._template, self._notes)
        questions = [message["content"] for message in history if message["role"] == "user"]
        if not questions:
            self._notes.add(RowWarning.NO_USER_TURN)
        if not all(question.strip() for question in questions):
            self._notes.add(RowWarning.EMPTY_PROMPT)
        if messages[-1]["role"] != "assistant":
            self._notes.add(RowWarning.TRAILING_TURNS)
        if len(self._result.passages) > 1:
            self._notes.add(RowWarning.CHAT_SPLIT)


def _has_content(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})
