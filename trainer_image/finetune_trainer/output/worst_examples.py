"""The held-out examples with the highest loss, as text in which each wrong token is marked."""

from itertools import groupby
from typing import TYPE_CHECKING

from finetune_api.base import ApiModel
from finetune_trainer.output.thumbnails import Pictures, pictures_of

if TYPE_CHECKING:
    from finetune_trainer.data.examples import Examples
    from finetune_trainer.data.tokenizer import Tokenizer
    from finetune_trainer.objectives.scorecard import Miss

_TOKENS_AROUND = 128
"""The number of tokens that are shown on each side of the first wrong token."""
_ELLIPSIS = "\u2026"


class Span(ApiModel):
    text: str
    trained: bool = False
    predicted: str | None = None
    """The token that the model finds most likely, if the span is one trained token and differs from it."""


class WorstExample(ApiModel):
    loss: float
    wrong_tokens: int
    trained_tokens: int
    spans: list[Span]
    example: int | None = None
    """The index among the held-out examples."""
    file: str | None = None
    """The file of the example's row. Examples that an earlier release prepared have neither a file nor a line."""
    line: int | None = None
    """The line on which the row starts or, in a file without lines, the row's number."""
    pictures: Pictures | None = None


def describe_miss(
    miss: "Miss", tokenizer: "Tokenizer | None", first_predicted: int, held_out: "Examples | None"
) -> WorstExample:
    """Renders the text around an example's first wrong token. Target i belongs to token i + `first_predicted`."""
    # These are imported here, because `finetune report` must import this module without numpy.
    from finetune_trainer.data.examples import IGNORED
    from finetune_trainer.data.tokenizer import decode_runs

    ids: list[int] = miss.document.tokens.tolist()
    targets = {place + first_predicted: t for place, t in enumerate(miss.document.targets.tolist()) if t != IGNORED}
    wrong = {}
    for (place, target), top_id in zip(targets.items(), miss.top_ids.tolist(), strict=True):
        ids[place] = target  # Show the original token in place of a mask token.
        if top_id != target:
            wrong[place] = top_id
    shown = range(max(0, min(wrong) - _TOKENS_AROUND), min(len(ids), min(wrong) + _TOKENS_AROUND))

    def run_of(place: int) -> tuple[bool, int | None]:
        """Each wrong token is a run of its own."""
        return place in targets, place if place in wrong else None

    runs = [list(run) for _, run in groupby(shown, key=run_of)]
    texts = decode_runs(tokenizer, ids[shown.start : shown.stop], map(len, runs))
    spans = [Span(text=_ELLIPSIS)] if shown.start else []
    for (place, *_), text in zip(runs, texts, strict=True):
        predicted = next(decode_runs(tokenizer, [wrong[place]], [1])) if place in wrong else None
        spans.append(Span(text=text, trained=place in targets, predicted=predicted))
    if shown.stop < len(ids):
        spans.append(Span(text=_ELLIPSIS))
    example = miss.document.example
    origin = held_out.place_of(example) if held_out and example is not None else None
    file, line = origin or (None, None)
    images = held_out.images_of(example) if held_out and example is not None else []
    return WorstExample(
        loss=miss.loss,
        wrong_tokens=len(wrong),
        trained_tokens=len(targets),
        spans=spans,
        example=example,
        file=file,
        line=line,
        pictures=pictures_of([bytes(image.content) for image in images]),
    )
