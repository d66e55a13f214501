"""Carries spans of characters over to the tokens of the whole text, which is never tokenized in pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter

from finetune_trainer.data.tokenizer import Tokenizer

Spans = list[tuple[int, int]]

_HEADER_CHARACTERS = 64


def encode_with_spans(text: str, spans: Spans, tokenizer: Tokenizer) -> tuple[list[int], Spans]:
    """A token that lies across the start of a span belongs to it, since the model has to write that token."""
    ids = tokenizer.encode(text)
    places = [place for span in spans for place in span]
    found = [index for place in places if (index := _from_landmark(text, place, ids, tokenizer)) is not None]
    if len(found) < len(places):
        if tokenizer.backend:
            return ids, _from_offsets(tokenizer.backend.encode(text, add_special_tokens=False).offsets, spans)
        found = [shared_length(tokenizer.encode(text[:place]), ids) for place in places]
    return ids, list(zip(found[::2], found[1::2], strict=True))


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How far two texts, or lists of tokens, agree from the start."""
    differences = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


def _from_landmark(text: str, place: int, ids: list[int], tokenizer: Tokenizer) -> int | None:
    """Counts on from the added token just before `place`. Asking for offsets would double the time to tokenize."""
    nearby = tokenizer.added_in(text[max(0, place - _HEADER_CHARACTERS) : place])
    if not nearby or text.count(nearby[-1]) != ids.count(landmark := tokenizer.added[nearby[-1]]):
        return None
    index = -1
    for _ in range(text.count(nearby[-1], 0, place)):
        index = ids.index(landmark, index + 1)
    header = _encode_header(text[text.rindex(nearby[-1], 0, place) : place], tokenizer)
    return index + len(header) if ids[index : index + len(header)] == header else None


@lru_cache(maxsize=64)
def _encode_header(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text)


def _from_offsets(offsets: Spans, spans: Spans) -> Spans:
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
        for start, end in spans
    ]
