"""Turns generated tokens into the text that a user of the served model would read."""

from collections.abc import Sequence

from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.generation.requests import Answer

_PROMPT_TAIL = 8
"""Enough tokens to hold <think> and a line break, even if the tokenizer has no token for the tag."""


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
            before, _, after = text.partition(self._opening)
            # Reasoning in <think> tags stays, as it does with other templates, because graders may look for its end.
            if not (before.strip() and self._opening.endswith("</think>")):
                text = after.lstrip()
        return text.rstrip().removesuffix(self._closing) if self._closing else text

    def ends_in_reasoning(self, prompt_ids: Sequence[int], answer: Answer) -> bool:
        """Whether the answer was truncated inside reasoning that has no <think> tag of its own to show that.

        DeepSeek-R1's template writes the tag into the prompt, and gpt-oss reasons in another channel than it answers.
        """
        if answer.is_complete or self._tokenizer is None:
            return False
        text = self._tokenizer.decode(answer.ids)
        if "</think>" in text or (self._opening and self._opening in text):
            return False
        if self._tokenizer.decode(list(prompt_ids[-_PROMPT_TAIL:])).rstrip().endswith("<think>"):
            return True
        opens_another_part = text.lstrip().startswith(tuple(self._tokenizer.control_tokens))
        return bool(self._opening) and opens_another_part
