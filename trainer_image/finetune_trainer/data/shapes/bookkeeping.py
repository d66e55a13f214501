"""Tells what a model could learn from apart from bookkeeping, by a field's name and by its value."""

import re
from enum import Enum, auto
from functools import lru_cache


class Kind(Enum):
    BOOKKEEPING = auto()
    """The field describes a row, as an id, a source or a score does."""
    CONTENT = auto()
    """The field is part of an example, however short its value is."""
    UNKNOWN = auto()
    """The name does not say, so the value decides."""


_BOOKKEEPING = re.compile(
    "(id|idx|index|uuid|guid|uid|hash|sha|signature|number|source|src|origin|dataset|subset|split|file|filename|path"
    "|url|link|title|licen[cs]e|copyright|author|annotator|creator|owner|by|model|generator|name|version|date|time"
    "|timestamp|at|created|updated|score|rating|reward|rank|vote|difficulty|level|priority|status|flag|categor(y|ies)"
    "|subcategory|tag|keyword|topic|subtopic|domain|type|kind|lang|language|locale|country|region|length|count|token"
    "|meta|metadata|usage|logprob|moderation|from|company|organi[sz]ation|department|team|assignee|reviewer|address)s?"
)
_CONTENT = re.compile(
    "(content|value|text|parts|message|conversation|dialog|dialogue|history|body|prompt|instruction|input|question"
    "|query|system|context|passage|paragraph|document|article|background|evidence|fact|hint|option|choice|schema"
    "|table|reasoning|thinking|thought|cot|rationale|explanation|output|response|completion|reply|argument"
    "|calls|tools|functions)s?"
)
_WORDS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_LETTER = re.compile(r"[^\W\d_]")
_SENTENCE_ENDS = (".", "?", "!", "\u3002", "\uff1f", "\uff01")
_PROSE_WORDS, _PROSE_CHARACTERS = 4, 8
_NAME_WORDS = 7
_LONGEST_SUFFIX = 2
_SAMPLE_CHARACTERS = 400

_IMAGE_ENDING = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)(\?\S*)?\s*\Z", re.IGNORECASE)
_ENCODED_IMAGE = ("data:image/", "iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
"""A data URL, and the base64 of the first bytes of a PNG, JPEG, GIF and WebP file."""
_RECORDING_ENDING = re.compile(r"\.(wav|mp3|flac|ogg|m4a|mp4|mov|mkv|webm|avi)\s*\Z", re.IGNORECASE)
_LONGEST_PATH = 2000


@lru_cache(maxsize=1024)
def kind_of_field(name: str) -> Kind:
    """The last word says most, so `prompt_id` is bookkeeping and `source_text` is content."""
    words = [word.lower() for word in _WORDS_OF_A_NAME.findall(name)]
    if words and (_BOOKKEEPING.fullmatch(words[-1]) or words[0] in ("original", "meta", "metadata")):
        return Kind.BOOKKEEPING
    # A name such as `response_quality` may be about an answer without being one, and `text_en` is still a text.
    nouns = [word for word in words if len(word) > _LONGEST_SUFFIX]
    return Kind.CONTENT if nouns and _CONTENT.fullmatch(nouns[-1]) else Kind.UNKNOWN


def is_prose(text: str) -> bool:
    """Whether this reads as a sentence, and not as a name, a code or a date."""
    sample = text[:_SAMPLE_CHARACTERS]
    words = [word for word in sample.split() if _LETTER.search(word)]
    is_name = len(words) <= _NAME_WORDS and 2 * sum(map(str.istitle, words)) > len(words)
    if (len(words) >= _PROSE_WORDS and not is_name) or (len(words) > 1 and text.rstrip().endswith(_SENTENCE_ENDS)):
        return True
    return not sample.isascii() and len(_UNSPACED_SCRIPT.findall(sample)) >= _PROSE_CHARACTERS


def is_image(text: str) -> bool:
    return text.startswith(_ENCODED_IMAGE) or _is_path(text, _IMAGE_ENDING)


def is_recording(text: str) -> bool:
    return _is_path(text, _RECORDING_ENDING)


def _is_path(text: str, ending: re.Pattern[str]) -> bool:
    """A sentence may end with a file's name too."""
    if len(text) > _LONGEST_PATH or not ending.search(text):
        return False
    return not is_prose(text) or not set(text.split()[0]).isdisjoint("/\\")
