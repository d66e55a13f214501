"""Refuses a job that would leave out much of its data, even where each row has a good reason."""

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.accounting import IgnoreList
from finetune_trainer.data.dataset import Source
from finetune_trainer.data.encoder import NOTHING_TO_LEARN, TOO_LONG
from finetune_trainer.data.row_warnings import LONG_ROWS, RowWarning
from finetune_trainer.data.store import StoredSource, TokenStore

_MAX_DROPPED_FRACTION = 0.1
_FEW_ROWS = 3
"""The number of rows with nothing to learn from that is always tolerated, even in a small file."""
_MAX_UNKNOWN_FRACTION = 0.05
_UNKNOWN_TOKENS = "unknownTokens"


def check_drops(source: Source, part: StoredSource, store: TokenStore, ignore_list: IgnoreList) -> None:
    of_source = f"of the {part.rows:,} rows of {source.spec.uri}"
    count, causes = part.drops.total(TOO_LONG)
    if count > _MAX_DROPPED_FRACTION * part.rows and not ignore_list.allows(LONG_ROWS):
        raise ignore_list.refusal_for(f"maxLength would drop {count:,} {of_source}. {causes}", LONG_ROWS)
    count, causes = part.drops.total(NOTHING_TO_LEARN)
    if count > max(_MAX_DROPPED_FRACTION * part.rows, _FEW_ROWS, store.spare_bad_rows):
        advice = f"Check that the right columns are read, or set spec.dataset.maxBadRows {count:,} higher"
        message = f"{count:,} {of_source} have nothing to learn from. {causes}. {advice}"
        raise JobError(Reason.DATASET_INVALID, message, source.field)


def check_unknown_tokens(store: TokenStore, ignore_list: IgnoreList) -> None:
    """Refuses data in which a large fraction of the tokens is the unknown token.

    A few are harmless, since a rare symbol is unknown at inference too. Many mean that the model cannot read the
    language.
    """
    fraction = store.unknown_tokens / store.tokens
    if fraction > _MAX_UNKNOWN_FRACTION and not ignore_list.allows(_UNKNOWN_TOKENS):
        rows = store.notes[RowWarning.UNKNOWN_TOKENS].sentence(RowWarning.UNKNOWN_TOKENS.value)
        raise ignore_list.refusal_for(
            f"{rows}, for {fraction:.0%} of all tokens; choose a model whose tokenizer covers this text",
            _UNKNOWN_TOKENS,
        )
