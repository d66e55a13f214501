"""Turns generated tokens into the text that a user of the served model would read."""

from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.generation.requests import Answer


class AnswerText:
    """Decodes answers. Special tokens stay, since a model may be trained to write them, but the template's do not."""

    def __init__(self, tokenizer: Tokenizer | None, *, is_chat: bool) -> None:
        self._tokenizer = tokenizer
        has_template = is_chat and tokenizer and tokenizer.stock.chat_template
        self._opening, self._closing = ChatTemplate(tokenizer).answer_frame if tokenizer and has_template else ("", "")

    def __call__(self, answer: Answer) -> str:
        ids = answer.ids[:-1] if answer.is_complete else answer.ids
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        text = self._tokenizer.decode(ids)
        if self._opening and self._opening in text:
            text = text.partition(self._opening)[2].lstrip()
        return text.rstrip().removesuffix(self._closing) if self._closing else text
