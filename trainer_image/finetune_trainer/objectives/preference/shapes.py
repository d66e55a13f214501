"""Which columns of a file hold its pairs."""

from collections.abc import Collection

from finetune_api.spec.sources import Columns
from finetune_trainer.data.shapes.detect import CHAT_EXTRAS, RowShape, detect_shape
from finetune_trainer.data.shapes.family import ShapeFamily
from finetune_trainer.data.shapes.fields import RowFields, WrongObjective
from finetune_trainer.data.shapes.other_tasks import PAIR_COLUMNS, PROMPT_COLUMNS, refuse_media

TOKEN_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
LAST_ANSWER_REPLACED = ("messages", "rejected_response")
"""The columns of ms-swift's format: a whole chat, and a worse answer to its last turn."""

_ANSWERS = (*(pair for pair in PAIR_COLUMNS if pair != TOKEN_COLUMNS[1:]), ("response", "rejected_response"))
_EXTRAS = {"instruction": ("input", "context", "history"), "query": ("history",)}
_KNOWN = (
    RowShape("pre-tokenized", TOKEN_COLUMNS),
    *(
        RowShape("pairs", (prompt, *answers), (*_EXTRAS.get(prompt, ()), *CHAT_EXTRAS))
        for answers in _ANSWERS
        for prompt in PROMPT_COLUMNS
    ),
    *(
        RowShape("pairs", answers, CHAT_EXTRAS)
        for answers in (*_ANSWERS, ("messages", "rejected_messages"), LAST_ANSWER_REPLACED)
    ),
)


class PairShapes(ShapeFamily):
    example_columns = "{prompt: COLUMN, chosen: COLUMN, rejected: COLUMN}"

    def is_header(self, names: Collection[str], columns: Columns | None) -> bool:
        return super().is_header(names, columns) or (columns is None and _known_shape(names) is not None)

    def detect(self, names: Collection[str], columns: Columns | None, lists: Collection[str]) -> RowShape | None:
        if columns and columns.chosen:
            return detect_shape(names, columns)
        shape = None if columns else _known_shape(names)
        if shape is None and (columns or detect_shape(names, None, lists)):
            raise WrongObjective(
                "these rows have no rejected answer; set spec.training.objective to causal-lm, "
                f"or name the pairs in spec.dataset.columns, as in {self.example_columns}"
            )
        return shape

    def check_row(self, fields: RowFields) -> None:
        refuse_media(fields)


def _known_shape(names: Collection[str]) -> RowShape | None:
    return next((shape for shape in _KNOWN if all(column in names for column in shape.columns)), None)
