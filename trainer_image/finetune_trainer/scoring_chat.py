"""Answers each message with a classifier's label or a reward model's score."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.labels.scores import predicted_labels
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowNotes
from finetune_trainer.data.shapes.messages import Message, plain_messages, read_messages
from finetune_trainer.data.shapes.text_columns import opens_messages
from finetune_trainer.data.sources.model_classifier import MULTI_LABEL, ClassifierConfig
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.model.heads.head import SEQUENCE_SCORES
from finetune_trainer.packing.documents import scored_document

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoringChat:
    """Each message is scored on its own."""

    model: Any
    head: ClassifierConfig
    tokenizer: Any
    template: str | None
    """The chat template, or None if the model reads plain text."""
    prompt: str | None
    """The user's turn that each message answers, if any."""
    context_length: int | None

    def answer(self, message: str, max_tokens: int, write: Callable[[str], None]) -> bool:
        ids = self._ids(message)
        if not ids or len(ids) > (self.context_length or len(ids)):
            limit = f"and the model takes {self.context_length:,}; shorten it" if ids else "so it has no score"
            raise JobError(Reason.INVALID_SPEC, f"the message has {len(ids):,} tokens, {limit}")
        with torch.no_grad():
            forward = SEQUENCE_SCORES.stock_forward(self.model, [[scored_document(ids)]], None)
            scores = forward.sequence_scores()[0, 0].cpu().numpy()
        if len(scores) == 1 or self.head.problem_type == "regression":
            write(" ".join(f"{score:.4f}" for score in scores))
        else:
            chosen = predicted_labels(scores, multi_label=self.head.problem_type == MULTI_LABEL)
            likeliest_first = sorted(chosen.items(), key=lambda label: -label[1])
            write("\n".join(f"{self.head.names[own]}\t{chance:.4f}" for own, chance in likeliest_first) or "(no label)")
        return True

    def forget(self) -> None:
        """There is no history to forget."""

    def _ids(self, message: str) -> list[int]:
        messages = self._messages(message) if self.template else None
        if messages is None:
            ids, end = list(self.tokenizer.encode(message, verbose=False)), self.tokenizer.eos_token_id
            # A reward model is trained on plain texts with the end token after them, here as in TRL.
            return [*ids, end] if self.template and end is not None and ids[-1:] != [end] else ids
        try:
            text = self.tokenizer.apply_chat_template(messages, chat_template=self.template, tokenize=False)
        except TemplateError as error:
            raise unsupported(f"its chat template refuses the chat ({error}); try --system ''") from error
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _messages(self, message: str) -> list[Message] | None:
        if self.prompt is not None:
            return [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": message}]
        if opens_messages(message):
            try:
                return plain_messages(read_messages(message, "messages", RowNotes()))
            except BadRow as error:
                raise JobError(Reason.INVALID_SPEC, f"the message is not a readable chat: {error}") from error
        if len(self.head.names) > 1:
            return [{"role": "user", "content": message}]
        logger.warning("The message is scored as plain text. To score it as an answer, pass its question as --prompt")
        return None
