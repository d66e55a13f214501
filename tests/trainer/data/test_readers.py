"""Files as people save them give the same rows as clean ones, and broken ones name their line."""

import csv
import gzip
import io
import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.spec.sources import DataSource
from finetune_trainer.data.readers import json_rows, plain
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, ClassNames
from finetune_trainer.data.scan import Scanner
from finetune_trainer.data.shapes.fields import fields_of
from finetune_trainer.data.sources.dataset import DataFile
from support.data import jsonl

ROWS = [
    {"prompt": "Café, s\u2019il vous plaît; merci", "completion": "007"},
    {"prompt": 'Say "null"\n\non two lines', "completion": "null"},
    {"prompt": " 1,50 €", "completion": "NA"},
]


def table(rows=ROWS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), content)
    return content.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """The rows of a file, with a bad one as the text of its problem."""
    folder = tmp_path_factory.mktemp("rows")

    def value(row):
        try:
            return fields_of(row)
        except BadRow as error:
            return f"line {row.line}: {error}"

    def rows(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        scanner = Scanner(DataSource(uri=name), "uri", text_by_line=False, sheet=None, card_class_names=ClassNames())
        batches = scanner.batches(DataFile(UPath(folder / name), name, "uri", name, images=None), print, max_rows=None)
        return [value(row) for batch in batches for row in batch.rows]

    return rows


LAYOUTS = {
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS).replace("}\n", "}\n \n"),
    "lines.txt": jsonl(ROWS),
    "no-ending": jsonl(ROWS).rstrip(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2, ensure_ascii=False) for row in ROWS),
    "wrapped-lines.jsonl": jsonl(ROWS).replace('"prompt": ', '"prompt":\n  '),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "pretty.json": "\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2, ensure_ascii=False),
    "commas.csv": table(),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "hinted.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": "Support answers, May\nText\n,\n" + table(),
    "titled-semicolons.csv": "Support answers;\n\n" + table(delimiter=";") + ";\n\n",
    "fenced.csv": f"```csv\n{table()}```\n",
    "header.csv": table(header=(" Prompt ", "COMPLETION")),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "tabs.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t"),
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("save", SAVES)
def test_every_layout_gives_the_same_rows_however_it_is_saved(read, save):
    assert {name: read(name, SAVES[save](text)) for name, text in LAYOUTS.items()} == dict.fromkeys(LAYOUTS, ROWS)


@pytest.mark.parametrize("save", SAVES)
def test_a_text_file_is_one_document_however_it_is_saved(read, save):
    assert read("book.txt.gz", SAVES[save]("\nChapter é\n\n  Once.\n  \n")) == [{"text": "Chapter é\n\n  Once."}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["café", "€5", "sisäänkirjautumista ei voi keskeyttää", "Plain.\n" * 200_000 + "é"], ids=len
)
def test_a_short_text_and_a_late_accent_are_read_right(read, text, encoding):
    assert "".join(row["text"] for row in read("a.txt", f"{text}\n".encode(encoding))) == text


def test_a_files_only_accent_may_lie_across_two_reads(read):
    text = "x" * (2**20 - 1) + "é"

    assert read("a.txt", text) == [{"text": text}]


def test_dates_in_a_parquet_tool_call_become_text(read):
    def rows(day):
        return [{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"day": day}}]}]}]

    assert read("calls.parquet", parquet(rows(date(2026, 5, 1)))) == rows("2026-05-01")


def test_a_long_text_streams_in_pieces_that_lose_nothing(read, monkeypatch):
    monkeypatch.setattr(plain, "_PIECE_CHARACTERS", 16)
    text = "\n".join(f"Line {number}\n" for number in range(20)).strip()

    assert "".join(row["text"] for row in read("book.txt", text)) == text


def test_parquet_calls_do_not_gain_each_others_arguments(read):
    rows = [{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]}]} for key in "ab"]

    assert read("calls.parquet", parquet(rows)) == rows
    assert read("plain.parquet", parquet(ROWS)) == ROWS


def test_tsv_without_quoting_keeps_its_quotes(read):
    rows = read("raw.tsv", 'prompt\tcompletion\n"Hi" she said\t"open\nsize\t5"\n')

    assert rows == [{"prompt": '"Hi" she said', "completion": '"open'}, {"prompt": "size", "completion": '5"'}]


def test_spaces_after_commas_belong_to_the_layout(read):
    assert read("typed.csv", 'prompt, completion\nA, "B, C"\n') == [{"prompt": "A", "completion": "B, C"}]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", 'prompt,completion\n"A\nB",C\nD,E,F\n', "line 4: it has 3 cells but the header has 2"),
        ("a.csv", 'prompt,completion\nA,B\n"C "D" E",F\n', "line 3: a quote is out of place"),
        ("a.csv", "prompt,completion,note\nA,B,\nC,D,\nHi, there,E,\n", "line 4: it has 4 cells"),
        ("a.jsonl", jsonl(ROWS).encode() + b'{"prompt": "\xe9"}', "line 4: byte 0xE9"),
        ("a.json", '[\n{"text": "A"},\n\n 7]', "line 4: a row must be an object"),
    ],
)
def test_a_broken_row_names_its_line(read, name, content, problem):
    assert read(name, content)[-1].startswith(problem)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", 'prompt,completion\nA,"B\nC,D\nE,F\n', "a.csv, line 2: a quote opens here"),
        ("a.csv", "prompt,completion,Prompt\nA,B,C\n", "names the column 'prompt' twice"),
        ("a.csv", "prompt,completion\nПривет,Здравствуйте\n".encode("cp1251"), "save it as UTF-8"),  # noqa: RUF001
        ("a.tsv", 'prompt\tcompletion\nA\t"B\nC\t5"\n', "a.tsv, line 2: .* ambiguous"),
        ("a.csv", ("prompt,completion\n" + "Hello,there\n" * 99 + "Thanks,Спасибо\n").encode("cp1251"), "as UTF-8"),
        ("a.txt", b"Some words.\n" * 50 + bytes(200), "not a text file"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
        ("a.json", '[\n{"text": "A"},\n{"text": "B"}\n{"text": "C"}]', "a.json, line 4: not valid JSON"),
        ("a.json", '[\n{"text": "A"},\n{"text": "B"}', "truncated"),
        ("a.jsonl", "version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode(), mtime=0)[:-20], "truncated"),
        ("a.jsonl.zst", pa.compress(jsonl(ROWS).encode(), "zstd", asbytes=True)[:-9], "truncated"),
        ("a.arrow", "text\nA\n", "not a readable Arrow file"),
        ("a.parquet", "text\nA\n", "not a readable Parquet file"),
        ("a.docx", "Some words", "its format is not known"),
    ],
)
def test_a_broken_file_stops_the_job_with_its_cause(read, name, content, problem):
    with pytest.raises(JobError, match=problem):
        read(name, content)


def test_a_row_beyond_the_limit_is_refused_and_the_next_one_is_still_read(read):
    large = {"text": "x" * MAX_ROW_CHARACTERS}

    assert read("a.jsonl", jsonl([large, {"text": "A"}])) == [
        "line 1: the row is larger than 16 MiB; split it",
        {"text": "A"},
    ]
    with pytest.raises(JobError, match="larger than 16 MiB"):
        read("a.json", json.dumps([large]))


cells = st.text(',;|\t"\n \\{}[]07aé日🙂\u2028\x85', max_size=12)
tables = st.lists(
    st.fixed_dictionaries({"prompt": cells.map("Q{}".format), "completion": cells}), min_size=1, max_size=6
)
unicode_saves = st.sampled_from([save for name, save in SAVES.items() if name != "windows-1252"])


@given(tables, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), unicode_saves)
def test_any_table_comes_back_cell_for_cell(read, rows, delimiter, quoting, save):
    ordered = [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]
    text = table(ordered, delimiter=delimiter, quoting=quoting)
    tab_counts = {line.count("\t") for line in text.split("\n") if line.strip()}
    assume(tab_counts != {1} or not any("\n" in cell for row in rows for cell in row.values()))

    assert read("any.csv", save(text)) == rows


@given(tables, st.sampled_from(["lines", None, 0, 2]), st.integers(64, 200), unicode_saves)
def test_any_json_comes_back_wherever_its_chunks_end(read, rows, indent, chunk, save):
    text = jsonl(rows) if indent == "lines" else json.dumps(rows, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        assert read("any.json", save(text)) == rows


@given(tables)
def test_any_parquet_table_comes_back(read, rows):
    assert read("any.parquet", parquet(rows)) == rows


@given(st.sampled_from(sorted(LAYOUTS)), st.integers(0, 150), st.integers(0, 20), st.binary(max_size=4))
def test_damage_anywhere_is_read_or_reported_and_never_crashes(read, name, start, length, noise):
    content = LAYOUTS[name].encode()
    try:
        outcome = read(name, content[:start] + noise + content[start + length :])
    except JobError as error:
        outcome = [error.message]

    assert all(isinstance(row, dict) or row.startswith((name, "line ")) for row in outcome)


def test_a_map_that_holds_a_key_twice_is_refused(read):
    column, file = pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int64())), io.BytesIO()
    pq.write_table(pa.table({"text": ["A"], "counts": column}), file)
    with pytest.raises(JobError, match="holds a key twice"):
        read("a.parquet", file.getvalue())
