"""Excel workbooks, written by openpyxl."""

import io
from datetime import date

import openpyxl
import pytest
from openpyxl.drawing.image import Image as Drawing
from PIL import Image

from support.data import trained, warned

HEADER = ("Prompt", "Completion")


def workbook(change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def answers(prepared):
    return [text.removesuffix("<|im_end|>") for text in trained(prepared)]


def test_cells_are_trained_as_the_sheet_shows_them(job):
    values = ["007", 42, 0.1 + 0.2, True, date(2031, 5, 4), "two_x000D_\nlines"]
    content = workbook(Rows=[("Our tickets",), (), HEADER, *(("Q", value) for value in values), (), (None, None)])

    assert answers(job.prepare(content, "rows.xlsx")) == ["007", "42", "0.3", "TRUE", "2031-05-04", "two\nlines"]


@pytest.mark.parametrize(
    ("value", "shown", "answer"),
    [(0.5, "0%", "50%"), (0.125, "0.0%", "12.5%"), (7, "000", "007"), (1200, "#,##0", "1200")],
)
def test_a_display_format_is_applied_where_it_changes_the_reading_and_otherwise_named(job, value, shown, answer):
    def formatted(book):
        book["Rows"]["B2"].number_format = shown

    prepared = job.prepare(workbook(formatted, Rows=[HEADER, ("Q", value)]), "rows.xlsx")

    assert answers(prepared) == [answer]
    assert warned(prepared, "is read as stored, not in its display format") == (shown == "#,##0")


def test_pictures_in_a_workbook_need_consent(job):
    def with_picture(book):
        Image.new("RGB", (4, 4)).save(job.folder / "a.png")
        book["Rows"].add_image(Drawing(job.folder / "a.png"), "C2")

    assert answers(job.prepare_without(["images"], workbook(with_picture, Rows=[HEADER, ("Q", "a")]), "rows.xlsx")) == [
        "a"
    ]


def test_rows_on_several_sheets_are_refused_until_one_is_named(job):
    content = workbook(March=[HEADER, ("Q", "a")], April=[HEADER, ("R", "b")])

    assert "the sheets March, April all hold rows" in job.refusal(content, "rows.xlsx").message
    assert answers(job.prepare(content, "rows.xlsx", dataset={"subset": "April"})) == ["b"]


def test_the_training_sheet_is_read_and_the_others_are_named(job):
    content = workbook(Notes=[("Read me",)], Test=[HEADER, ("Q", "b")], Train=[HEADER, ("Q", "a")])
    prepared = job.prepare(content, "rows.xlsx")

    assert answers(prepared) == ["a"]
    assert warned(prepared, "and not Notes, Test")
    assert answers(job.prepare(content, "rows.xlsx", dataset={"subset": "Test"})) == ["b"]


def test_an_error_in_a_cell_names_its_row(job):
    content = workbook(Rows=[HEADER, ("Q", "a"), ("Q", "#N/A")])

    assert job.refusal(content, "rows.xlsx").message.startswith("rows.xlsx, row 3: field completion is missing")


def test_a_workbook_that_is_cut_short_is_refused(job):
    content = workbook(Rows=[HEADER, ("Q", "a")])

    assert "not a readable Excel workbook" in job.refusal(content[:-99], "rows.xlsx").message
