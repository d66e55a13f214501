"""Maps character spans to token ranges. The text is always tokenized as a whole, and never span by span."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter

from finetune_trainer.data.tokenizer import Tokenizer

Spans = list[tuple[int, int]]

_HEADER_CHARACTERS = 64
_FEW_SPANS = 32


def encode_with_spans(text: str, spans: Spans, tokenizer: Tokenizer, max_length: int) -> tuple[list[int], Spans]:
    """Returns the text's tokens, and for each character span the range of tokens that covers it.

    Text far beyond `max_length` is left out of both.
    """
    text = tokenizer.prefix_with_tokens(text, max_length)
    spans = [(start, end) for start, end in spans if start < len(text)]
    ids = tokenizer.encode(text)
    # Asking for offsets makes tokenizing a third slower, and nearly every boundary lies just after an added token.
    # Counting from there goes through the whole text for each boundary, so it pays only while they are few.
    if tokenizer.backend and len(spans) > _FEW_SPANS:
        return ids, _ranges_by_offsets(text, spans, tokenizer)
    counted = [_count_from_added_token(text, at, ids, tokenizer) for span in spans for at in span]
    boundaries = [index for index in counted if index is not None]
    if len(boundaries) < len(counted):
        if tokenizer.backend:
            return ids, _ranges_by_offsets(text, spans, tokenizer)
        # A tokenizer that is written in Python gives no offsets, so the text up to each boundary is tokenized too.
        boundaries = [common_prefix_length(tokenizer.encode(text[:at]), ids) for span in spans for at in span]
    return ids, list(zip(boundaries[::2], boundaries[1::2], strict=True))


def encode_with_cuts(
    text: str, spans: Spans, cuts: list[int], tokenizer: Tokenizer, max_length: int
) -> tuple[list[int], Spans]:
    """Works like `encode_with_spans`, but lets no token lie across a cut.

    Alpaca's prompt ends in a colon, which many tokenizers merge with the start of the answer. A server tokenizes the
    prompt alone, so training must keep the colon's token apart too.
    """
    cuts = [at for at in cuts if _tokens_merge(text[max(0, at - _HEADER_CHARACTERS) : at], text[at:], tokenizer)]
    ids: list[int] = []
    ranges: Spans = []
    for start, end in pairwise([0, *cuts, len(text)]):
        # Some tokenizers add a space at the start of a text. To avoid that, each later piece is encoded after one
        # character, whose tokens are then dropped.
        piece = text[start:end]
        context = next((own for own in "\n0a" if not _tokens_merge(own, piece, tokenizer)), "") if start else ""
        shift, skipped = len(context) - start, len(tokenizer.encode(context))
        inside = [
            (max(first, start) + shift, min(last, end) + shift) for first, last in spans if first < end and last > start
        ]
        own_ids, own_ranges = encode_with_spans(context + piece, inside, tokenizer, max_length)
        ranges += [(first + len(ids) - skipped, last + len(ids) - skipped) for first, last in own_ranges]
        ids += own_ids[skipped:]
        if len(ids) > max_length:
            break
    return ids, ranges


def _tokens_merge(before: str, after: str, tokenizer: Tokenizer) -> bool:
    """Returns whether the tokens of `before` change when `after` follows it."""
    alone = tokenizer.encode(before)
    return tokenizer.encode(before + after[:_HEADER_CHARACTERS])[: len(alone)] != alone


def _count_from_added_token(text: str, at: int, ids: list[int], tokenizer: Tokenizer) -> int | None:
    """Returns the number of tokens before `at`, or None if no added token is near or a token straddles `at`."""
    nearby = tokenizer.added_in(text[max(0, at - _HEADER_CHARACTERS) : at])
    if not nearby:
        return None
    token, token_id = nearby[-1], tokenizer.added[nearby[-1]]
    if text.count(token) != ids.count(token_id):
        return None
    index = -1
    for _ in range(text.count(token, 0, at)):
        index = ids.index(token_id, index + 1)
    header = _encode_header(text[text.rindex(token, 0, at) : at], tokenizer)
    return index + len(header) if ids[index : index + len(header)] == header else None


@lru_cache(maxsize=64)
def _encode_header(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text)


def _ranges_by_offsets(text: str, spans: Spans, tokenizer: Tokenizer) -> Spans:
    assert tokenizer.backend is not None
    offsets = tokenizer.backend.encode(text, add_special_tokens=False).offsets
    ranges = []
    for start, end in spans:
        # A token that lies across the start belongs to the span, since the model has to write that token. The exception
        # is an added token that ends the prompt and absorbs the white space after it, as Phi-3's <|assistant|> does.
        first = bisect_right(offsets, start, key=itemgetter(1))
        token_start = offsets[first][0] if first < len(offsets) else start
        if text[token_start:start].strip() in tokenizer.added:
            first += 1
        ranges.append((first, bisect_left(offsets, end, key=itemgetter(0))))
    return ranges


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of the common prefix of two texts, or of two lists of tokens."""
    differences = (index for index, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))
