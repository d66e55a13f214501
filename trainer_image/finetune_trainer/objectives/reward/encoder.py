"""Reads pairs as the losses on a language head do, and gives them the tokens that the served model will get."""

from finetune_trainer.data.chat.spans import render_chat
from finetune_trainer.data.chat.verbatim import is_verbatim
from finetune_trainer.data.encoder import ParsedRow
from finetune_trainer.data.examples import Example, TokenSequence
from finetune_trainer.data.row_warnings import RowWarning
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.fields import UnsupportedData, is_set
from finetune_trainer.objectives.preference.encoder import PairEncoder

_MARGIN = "margin"


class ScoredPairEncoder(PairEncoder):
    def examples(self, row: ParsedRow) -> list[Example]:
        # Other numbers beside a pair are bookkeeping, but TRL would subtract this one inside the loss.
        if is_set(row.fields.get(_MARGIN)):
            raise UnsupportedData(
                f"the column {_MARGIN} would not change the loss, as it does in TRL; "
                f"to train without it, add {_MARGIN} to spec.dataset.ignore"
            )
        return super().examples(row)

    def chat_sequences(self, chat: Chat, row: ParsedRow) -> list[TokenSequence]:
        """Makes none of a language model's repairs. An added end token, for one, would move the scored position."""
        if is_verbatim(chat, self.template):
            return super().chat_sequences(chat, row)
        ids = self.whole_chat_ids(chat, row)
        turns = render_chat(chat, self.template, self.max_length)  # This tells the prompt from the answers.
        for warning in (RowWarning.NO_USER_TURN, RowWarning.EMPTY_PROMPT):
            if warning in turns.notes:
                row.notes.add(warning)
        if row.rendered_chat is None:
            row.rendered_chat, row.rendering = chat, turns
        return [TokenSequence(ids, ids)] if turns.answers else []
