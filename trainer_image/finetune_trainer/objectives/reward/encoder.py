"""Reads pairs as the losses on a language head do."""

from finetune_trainer.data.encoder import ParsedRow
from finetune_trainer.data.examples import Example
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
