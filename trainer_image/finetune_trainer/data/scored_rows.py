"""Writes the held-out rows of a job that scores whole sequences as the user gave them, for predictions.jsonl.

Like the rows that graders get, they are read in a second pass, once it is known which rows are held out.
"""

from collections.abc import Sequence
from pathlib import Path

from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.dataset import Source
from finetune_trainer.data.encoder import ParsedRow, RowEncoder
from finetune_trainer.data.graded_rows import RowOrigins, chosen_rows
from finetune_trainer.data.grader_columns import json_value
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.data.questions import question_of
from finetune_trainer.data.shapes.fields import as_text
from finetune_trainer.data.shapes.messages import Message, plain_messages


def write_scored_rows(
    sources: Sequence[Source], origins: RowOrigins, encoder: RowEncoder, spec: FineTuneJobSpec, path: Path
) -> None:
    with path.open("wb") as file:
        for batch, chosen in chosen_rows(sources, origins, spec):
            for row, example in chosen:
                shown = PromptRow(
                    file=json_value(batch.reading.file),
                    line=row.line,
                    place=json_value(batch.place(row)),
                    example=example,
                    prompt_ids=[],
                    prompt=json_value(_prompt(encoder.parse(row, batch), encoder)),
                    expected=None,
                    columns={},
                )
                file.write(shown.model_dump_json().encode() + b"\n")


def _prompt(row: ParsedRow, encoder: RowEncoder) -> str | list[Message]:
    """Returns the text or chat that has the label, or else the prompt of a pair."""
    if row.shape.label is None:
        question = question_of(row, encoder) if encoder.tokenizer else None
        return question.prompt if question else ""
    if row.shape.is_chat:
        return plain_messages(row.chat().messages)
    column = row.shape.columns[0]
    return str(as_text(row.fields[column], column))
