"""Keeps the messages before an answer, and renders the answer with them."""

from dataclasses import replace

from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.chat.turns import Turn, render_turn
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import Message

WINDOW_MESSAGES = 16


class NeedsWholeHistory(Exception):
    """The template writes a turn in a way that depends on messages outside the window."""


class History:
    """Renders each answer with all the messages before it."""

    def __init__(self, chat: Chat, template: ChatTemplate) -> None:
        self._chat = chat
        self._template = template
        self._messages: list[Message] = []
        self.images = 0

    def append(self, message: Message) -> None:
        self._messages.append(message)
        self.images += (message["content"] or "").count(IMAGE_MARK)

    def turn(self, answer: Message) -> Turn:
        return render_turn(self._messages, answer, self._chat, self._template)

    def note_trained(self, answer: Message, turn: Turn, end: int) -> None:
        """`answer` is about to be appended, and its end token stops at `end`."""

    def verify(self) -> None:
        """Checks the renderings after the last answer. Only a subclass has anything to check."""


class SlidingHistory(History):
    """Renders each answer with a sliding window of recent messages, and prepends the text of the earlier ones.

    This is correct only if the template never rewrites earlier text. So each turn must extend the text before it, and
    the last turn must equal its rendering with the whole history.
    """

    def __init__(self, chat: Chat, template: ChatTemplate) -> None:
        super().__init__(chat, template)
        self._first = 0
        """The index of the first recent message."""
        self._opening: list[Message] = []
        """The system prompt and the last user message before the window, which templates look for."""
        self._question: list[Message] = []
        self._earlier = self._earlier_in_window = ""
        """The text up to the end of the window's first answer, as rendered in the whole chat and in the window."""
        self._last: tuple[int, Message, Turn] | None = None

    def append(self, message: Message) -> None:
        super().append(message)
        if message["role"] == "user":
            self._question = [message]

    def turn(self, answer: Message) -> Turn:
        turn = self._in_window(answer)
        if not turn.text.startswith(self._earlier_in_window):
            raise NeedsWholeHistory
        shift = len(self._earlier) - len(self._earlier_in_window)
        return replace(turn, text=self._earlier + turn.text[len(self._earlier_in_window) :], start=turn.start + shift)

    def note_trained(self, answer: Message, turn: Turn, end: int) -> None:
        self._last = len(self._messages), answer, turn
        if len(self._messages) - self._first < WINDOW_MESSAGES:
            return
        self._first = len(self._messages)
        self._opening = [message for message in self._messages[:1] if message["role"] == "system"] + self._question
        window = self._in_window(answer)
        self._earlier, self._earlier_in_window = (
            turn.text[:end],
            window.text[: window.start] + turn.text[turn.start : end],
        )

    def verify(self) -> None:
        assert self._last is not None
        index, answer, turn = self._last
        whole = render_turn(self._messages[:index], answer, self._chat, self._template)
        if whole.start != turn.start or not turn.text.startswith(whole.text):
            raise NeedsWholeHistory

    def _in_window(self, answer: Message) -> Turn:
        return render_turn(self._opening + self._messages[self._first :], answer, self._chat, self._template)
