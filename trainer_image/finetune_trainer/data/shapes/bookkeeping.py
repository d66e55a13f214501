"""Tells trainable content apart from bookkeeping such as ids and scores, by a field's name and its value."""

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
_BOOKKEEPING_OPENS = re.compile("meta|metadata|header|encrypted|num|n|total|has|is")
_CONTENT = re.compile(
    "(content|text|parts|message|conversation|dialog|dialogue|history|body|prompt|instruction|input|question|query"
    "|system|context|passage|paragraph|sentence|premise|hypothesis|document|article|background|evidence|fact|hint"
    "|option|choice|ending|distractor|schema|table|reasoning|thinking|thought|cot|rationale|explanation|output"
    "|response|completion|reply|argument|calls|tools|functions)s?"
)
_OPTION = re.compile("(op)?[a-h]", re.IGNORECASE)
"""The columns of a multiple-choice question."""
_IMAGE_NAME = re.compile("(image|img|photo|picture|screenshot)s?(_?(path|file|file_?name|name|url|uri|id)s?)?(_?\\d+)?")
_WORDS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LONGEST_SUFFIX = 2

_DENSE_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]")
"""Thai, Lao, Japanese, Chinese and Korean, whose sentences have few spaces or none."""
_LETTER = re.compile(r"[^\W\d_]")
_CODE_SIGN = re.compile(r"[(){};]")
_SENTENCE_ENDS = (".", "?", "!", "\u3002", "\uff1f", "\uff01")
_PROSE_WORDS, _PROSE_CHARACTERS, _CODE_SIGNS = 4, 8, 4
_NAME_WORDS = 7
_SAMPLE_CHARACTERS = 400

_IMAGE_ENDING = re.compile(
    r"\.(png|jpe?g|jfif|jp2|jxl|webp|gif|bmp|tiff?|avif|hei[cf]|svg|p[gp]m|dcm)(\?\S*)?\s*\Z", re.IGNORECASE
)
_ENCODED_IMAGE = ("data:image/", "iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
"""A data URL, and the base64 of the first bytes of a PNG, JPEG, GIF and WebP file."""
_RECORDING_ENDING = re.compile(r"\.(wav|mp3|flac|ogg|m4a|mp4|mov|mkv|webm|avi)\s*\Z", re.IGNORECASE)
_LONGEST_PATH = 2000
_LONGEST_HASH = 64


@lru_cache(maxsize=1024)
def kind_of_field(name: str) -> Kind:
    """Classifies a field mainly by its name's last word, so `prompt_id` is bookkeeping and `source_text` is content."""
    words = [word.lower() for word in _WORDS_OF_A_NAME.findall(name)]
    if words and (_BOOKKEEPING.fullmatch(words[-1]) or _BOOKKEEPING_OPENS.fullmatch(words[0])):
        return Kind.BOOKKEEPING
    if words == ["tool", "choice"]:
        return Kind.BOOKKEEPING  # It tells a server what to do, and no template writes it.
    # A name such as `response_quality` may be about an answer without being one, and `text_en` is still a text.
    nouns = [word for word in words if len(word) > _LONGEST_SUFFIX]
    return Kind.CONTENT if _OPTION.fullmatch(name) or (nouns and _CONTENT.fullmatch(nouns[-1])) else Kind.UNKNOWN


def names_images(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(name.lower()))


def is_prose(text: str) -> bool:
    """Whether this reads as a sentence or a program, and not as a name, a reference number or a date."""
    sample = text[:_SAMPLE_CHARACTERS]
    words = [word for word in sample.split() if _LETTER.search(word)]
    capitals = sum(word[0].isupper() for word in words)
    is_name = len(words) <= _NAME_WORDS and 2 * capitals > len(words)
    is_sentence = len(words) > 1 and text.rstrip().endswith(_SENTENCE_ENDS) and not text.istitle()
    if (len(words) >= _PROSE_WORDS and not is_name) or is_sentence or len(_CODE_SIGN.findall(sample)) >= _CODE_SIGNS:
        return True
    return not sample.isascii() and len(_DENSE_SCRIPT.findall(sample)) >= _PROSE_CHARACTERS


def is_image(value: str | bytes) -> bool:
    """Whether this is an image's path or content. Binary data counts as one, unless it is as short as a hash."""
    if isinstance(value, bytes):
        return len(value) > _LONGEST_HASH
    return value.startswith(_ENCODED_IMAGE) or (len(value) <= _LONGEST_PATH and bool(_IMAGE_ENDING.search(value)))


def is_encoded_image(text: str) -> bool:
    return text.startswith(_ENCODED_IMAGE) and len(text) > _LONGEST_HASH


def is_recording(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and bool(_RECORDING_ENDING.search(text))
