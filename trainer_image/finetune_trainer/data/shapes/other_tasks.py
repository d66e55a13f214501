"""Recognises rows that were made for another method, and would teach the wrong thing as plain answers."""

import re
from collections.abc import Iterable, Sequence

from finetune_api.spec.training import ADVICE_FOR_LABELS, ADVICE_FOR_PAIRS
from finetune_trainer.data.shapes.detect import RowShape
from finetune_trainer.data.shapes.fields import MEDIA_REFUSAL, RowFields, UnsupportedData, WrongObjective

PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_ids", "rejected_ids"),
)
_WORSE_ANSWERS = ("rejected_response", "rejected_messages")
"""The columns for a rejected answer, which ms-swift adds to a row of any shape."""
PROMPT_COLUMNS = ("prompt", "question", "instruction", "query", "input", "conversations", "messages")
LABEL_COLUMNS = (
    *("label", "labels", "label_text", "label_name", "category", "categories", "class", "classes", "intent"),
    *("sentiment", "topic", "tag", "tags", "target"),
)
_RATING_COLUMNS = ("label", "labels", "kto_tag", "desirable", "is_good", "good", "is_correct", "thumbs_up")
_MAY_BE_A_CLASS = ("label", "labels")
_BAD = frozenset({"false", "0", "-1", "0.0", "-1.0", "no", "bad", "undesirable", "rejected", "incorrect"})
_RATINGS = _BAD | {"true", "1", "+1", "1.0", "yes", "good", "desirable", "chosen", "accepted", "correct"}
"""The values that count as a rating. They are strings, because every cell of a table is text."""
_GROUNDING_TAG = re.compile("<bbox>|<ref-object>")
_MIN_FRACTION = 0.9
_MEDIA = frozenset({"audio", "audios", "video", "videos"})


def refuse_other_tasks(fields: RowFields) -> None:
    for better, worse in PAIR_COLUMNS:
        if better in fields and worse in fields:
            alone = f". To fine-tune on {better} alone, set spec.dataset.columns to {_columns_for(better, fields)}"
            advice = ADVICE_FOR_PAIRS if better == "chosen_ids" else ADVICE_FOR_PAIRS + alone
            raise WrongObjective(f"these are preference pairs ({better}, {worse}); {advice}")
    if worse_answers := [name for name in _WORSE_ANSWERS if fields.get(name)]:
        columns = "{messages: messages}" if "messages" in fields else _columns_for("response", fields)
        raise WrongObjective(
            f"these are preference pairs ({worse_answers[0]}); {ADVICE_FOR_PAIRS}. "
            f"To fine-tune on the better answer alone, set spec.dataset.columns to {columns}"
        )
    refuse_media(fields)


def refuse_media(fields: RowFields) -> None:
    if media := [name for name in _MEDIA.intersection(fields) if fields[name]]:
        raise UnsupportedData(f"field {media[0]}: {MEDIA_REFUSAL}")


def rating_columns(first_rows: Sequence[RowFields], shape: RowShape) -> tuple[str, ...]:
    """Returns the columns that may rate an answer. A column that often holds other values is a class or a score."""
    if shape.label or shape.name in ("text", "pre-tokenized", "pairs", "prompt"):
        return ()

    def holds_ratings(name: str) -> bool:
        values = [value for row in first_rows if (value := _value(row, name))]
        return sum(value in _RATINGS for value in values) >= _MIN_FRACTION * len(values)

    return tuple(name for name in _RATING_COLUMNS if name not in shape.columns and holds_ratings(name))


def rating_in(fields: RowFields, columns: Sequence[str]) -> str | None:
    return next((name for name in columns if name in fields and _value(fields, name) in _RATINGS), None)


def refuse_ratings(fields: RowFields, columns: Sequence[str], shape: RowShape) -> None:
    if name := rating_in(fields, columns):
        keys = ("messages",) if len(shape.columns) == 1 else ("prompt", "completion")
        named = ", ".join(f"{key}: {column}" for key, column in zip(keys, shape.columns, strict=True))
        choice = f", or set spec.dataset.columns to {{{named}}}" if name in _MAY_BE_A_CLASS else ""
        raise UnsupportedData(
            f"these are preference labels, which need a method such as KTO; keep the good rows, without {name}. "
            f"If {name} means something else, add it to spec.dataset.ignore{choice}{advice_for_labels([name])}"
        )


def advice_for_labels(unused_columns: Iterable[str]) -> str:
    """Returns a sentence to append to a message if one of the columns is named like a label, or else nothing."""
    name = next((name for name in unused_columns if name in LABEL_COLUMNS), None)
    return f". To predict {name}, {ADVICE_FOR_LABELS}" if name else ""


def refuse_bad_answers(fields: RowFields, columns: Sequence[str]) -> None:
    """Refuses a row whose answer is rated as bad, even if the user has chosen the columns.

    Columns such as `label` do not count, because they may hold a class.
    """
    for name in columns:
        if name not in _MAY_BE_A_CLASS and _value(fields, name) in _BAD:
            problem = f"its {name} rates the answer as bad, and it would be trained like a good one"
            raise UnsupportedData(f"{problem}; keep only the good rows, or set in spec.dataset: ignore: [{name}]")


def refuse_grounding(fields: RowFields) -> None:
    """Refuses ms-swift's grounding tags, which ms-swift fills in from `objects` in a form that depends on the model."""
    if fields.get("objects") and (found := _GROUNDING_TAG.search(str(fields))):
        problem = f"{found[0]} stands for an item of the column objects, which each model writes in a form of its own"
        raise UnsupportedData(f"{problem}; write the boxes and their names into the text as your model expects them")


def _value(fields: RowFields, name: str) -> str:
    value = fields.get(name)
    return "" if value is None else str(value).strip().lower()


def _columns_for(answer: str, fields: RowFields) -> str:
    if prompt := next((name for name in PROMPT_COLUMNS if fields.get(name)), None):
        return f"{{prompt: {prompt}, completion: {answer}}}"
    return f"{{text: {answer}}}" if isinstance(fields.get(answer), str) else f"{{messages: {answer}}}"
