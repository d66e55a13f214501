"""Valid UTF-8 always reads as UTF-8, and Windows-1252 is believed only where it gives Western text."""

import gzip
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.manifest_files import read_documents
from finetune_trainer.data.readers.decoding import text_encoding
from finetune_trainer.data.readers.rows import BadFile


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = UPath(tmp_path_factory.mktemp("text") / "file")

    def save(content):
        path.write_bytes(content)
        return path

    return save


# A file with zero bytes may be UTF-16 or binary, although those are valid UTF-8 too.
characters = st.one_of(
    st.characters(codec="utf-8", exclude_characters="\0"),
    st.characters(min_codepoint=1, max_codepoint=0x9F),
    st.sampled_from("é€日本語🙂\ufeff\ufffd"),
)
starts = st.sampled_from(["", "GIF89a", "ID3", "\x1b$B", "+/v8", '<meta charset="windows-1252">', "# coding: cp1252\n"])
paddings = st.sampled_from([0, 120, 4090, 8186]).flatmap(lambda least: st.integers(least, least + 8))


@given(starts, paddings, st.text(characters, max_size=12), st.sampled_from([1, 50]))
@example("", 4095, "🙂", 1)
@example("é", 125, "🙂", 1)
@example("", 0, "\x01", 1)
@example('<meta charset="windows-1252">', 0, "", 1)
def test_valid_utf_8_always_reads_as_utf_8(saved, start, padding, text, repeats):
    content = (start + "x" * padding + text * repeats).encode()

    assert text_encoding(saved(content)) == ("utf-8-sig" if content.startswith("\ufeff".encode()) else "utf-8")


@pytest.mark.parametrize("text", ["one\0field and then some more words\n", "é\0\0b\n"])
def test_a_stray_zero_byte_leaves_utf_8_as_it_is(saved, text):
    assert text_encoding(saved(text.encode())) == "utf-8"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_after_100_megabytes(saved, encoding):
    plain = gzip.compress(b"Nothing but ASCII is in this row of 50 characters\n" * 20_000)
    path = saved(plain * 100 + gzip.compress("café\n".encode(encoding)))
    text_encoding(UPath(__file__))  # This loads chardet's models, which are not to be counted.
    tracemalloc.start()
    try:
        assert text_encoding(path) == encoding
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "text",
    [
        "«\xa0À\xa0» et «\xa0café\xa0», l\u2019été…”",
        "„Fuß“ weiß…",
        "NESTLÉ® ———— ••••",
        "hääyö",
        "óþægilegt",
        "ATÉ AMANHÃ… “MAÇÃ”",
        "Très célèbre café à côté. " * 3 + "££££",
    ],
)
def test_western_typography_is_not_taken_for_mojibake(saved, text):
    assert text_encoding(saved(f"é\n{text}\n".encode("cp1252"))) == "cp1252"


@pytest.mark.parametrize(
    "word", ["café", "voilà", "Só", "Спасибо", "it\u2019s", "日", "日本語", "🙂", "łza", "\ufeffa"]
)
def test_utf_8_whose_first_accent_is_damaged_is_still_utf_8(saved, word):
    assert text_encoding(saved(b"caf\xe9\n" + b"Plain words in between.\n" * 50_000 + word.encode())) == "utf-8"


@pytest.mark.parametrize(
    ("word", "encoding"), [("Спасибо", "cp1251"), ("καλημέρα", "cp1253"), ("こんにちは", "shift_jis")]
)
def test_another_code_page_is_refused_with_its_line(saved, word, encoding):
    content = b"caf\xe9\n" + b"Plain words in between.\n" * 50_000 + word.encode(encoding)

    with pytest.raises(BadFile, match="code page other than Windows-1252; save it as UTF-8") as raised:
        text_encoding(saved(content))
    assert raised.value.line == 50_002


def test_a_manifest_in_utf_32_or_windows_1252_keeps_its_accents(saved):
    for encoding in ("utf-32", "cp1252"):
        assert read_documents(saved("system: café\n".encode(encoding))) == [{"system": "café"}]


def test_a_damaged_comment_leaves_a_manifest_in_utf_8(saved):
    assert read_documents(saved(b"# caf\xe9\nsystem: caf\xc3\xa9\n")) == [{"system": "café"}]


@pytest.mark.parametrize("content", [b"# caf\xc3\xa9\nsystem: caf\xe9\n", "# Спасибо\nsystem: да\n".encode("cp1251")])
def test_a_manifest_with_mojibake_is_refused_at_its_first_doubtful_value(saved, content):
    with pytest.raises(JobError, match=r"line 2: .* save the file as UTF-8"):
        read_documents(saved(content))


def test_the_command_line_starts_without_chardet():
    script = "import sys, finetune_cli.main, finetune_api.manifest; sys.exit('chardet' in sys.modules)"

    subprocess.run([sys.executable, "-c", script], check=True)
