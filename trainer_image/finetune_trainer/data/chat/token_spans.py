"""Carries spans of characters over to the tokens of the whole text, which is never tokenized in pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter

from finetune_trainer.data.tokenizer import Tokenizer

Spans = list[tuple[int, int]]


def encode_with_spans(text: str, spans: Spans, tokenizer: Tokenizer, max_length: int) -> tuple[list[int], Spans]:
    """The text's tokens, and for each span of characters the range of tokens that covers it.

    What lies far beyond `max_length` is left out of both.
    """
    text = tokenizer.covering(text, max_length)
    spans = [(start, end) for start, end in spans if start < len(text)]
    if tokenizer.backend is None:
        # A tokenizer that is written in Python gives no offsets, so the text up to each boundary is tokenized too.
        ids = tokenizer.encode(text)
        boundaries = {at: shared_length(tokenizer.encode(text[:at]), ids) for span in spans for at in span}
        return ids, [(boundaries[start], boundaries[end]) for start, end in spans]
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    ids, offsets = encoding.ids, encoding.offsets
    ranges = []
    for start, end in spans:
        # A token that lies across the start belongs to the span, since the model has to write that token. The exception
        # is an added token that ends the prompt and absorbs the white space after it, as Phi-3's <|assistant|> does.
        first = bisect_right(offsets, start, key=itemgetter(1))
        if (
            first < len(ids)
            and offsets[first][0] < start
            and text[offsets[first][0] : start].strip() in tokenizer.added
        ):
            first += 1
        ranges.append((first, bisect_left(offsets, end, key=itemgetter(0))))
    return ids, ranges


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the prefix that two texts, or two lists of tokens, have in common."""
    differences = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))
