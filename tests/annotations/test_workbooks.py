"""A workbook's cells are read as the sheet displays them."""

import io
import struct
import tracemalloc
import zipfile

import pytest
import xlsxwriter
from containers import build_workbook, replace_member
from python_calamine import CalamineWorkbook
from recording_reporter import RecordingReporter
from sources import read_files
from workbooks import write_xls, write_xlsb, write_xlsx

from capcli.annotations.formats.workbook import read_workbook_sheets
from capcli.annotations.source import Source
from capcli.errors import CapcliError

WRITERS = pytest.mark.parametrize("write", [write_xlsx, write_xls, write_xlsb])
# The expected texts are those of LibreOffice's "save cell content as shown".
DISPLAYED_TEXTS = [
    (7, "00000", "00007"),
    (0.15, "0%", "15%"),
    (0.4375, "h:mm", "10:30"),
    (0.4375 + 45 / 86400, "h:mm", "10:30"),
    (0.4375, "h:mm AM/PM", "10:30 AM"),
    (1.5, "[h]:mm:ss", "36:00:00"),
    (45000, "dd.mm.yyyy", "15.03.2023"),
    (45000.75, "yyyy-mm-dd", "2023-03-15"),
    (45000, "[$-409]d\\-mmm\\-yy;@", "15-Mar-23"),
    (1234567, "#,##0", "1,234,567"),
    (2.5, "0.00", "2.50"),
    (-3.25, "#,##0.0;(#,##0.0)", "(3.3)"),
    (42, '"S-"0000', "S-0042"),
    (42, "[$-409]0000", "0042"),
    (2.5, '0.0" mm"', "2.5 mm"),
    ("a7", '"S-"@', "S-a7"),
    ("007", "0.00", "007"),
    (123456789012345, "General", "123456789012345"),
]
TABLE = [["image", "caption"], ["a.jpg", "A dog."]]


def read_cells(tmp_path, content, reporter=None):
    (path := tmp_path / "book").write_bytes(content)
    source = Source(path=path, reporter=RecordingReporter() if reporter is None else reporter)
    return [rows for _, rows in read_workbook_sheets(path, source) if rows][-1]


def write_ods(row_xml):
    table = f'<table:table table:name="Sheet">{row_xml}</table:table></office:spreadsheet>'
    return replace_member(
        build_workbook("ods", {"Empty": []}),
        "content.xml",
        lambda xml: xml.replace(b"</office:spreadsheet>", table.encode()).replace(
            b"<office:document-content",
            b'<office:document-content xmlns:t="urn:oasis:names:tc:opendocument:xmlns:text:1.0"',
        ),
    )


@WRITERS
def test_number_formats_are_applied(tmp_path, write):
    content = write([[(value, code)] for value, code, _ in DISPLAYED_TEXTS])
    assert read_cells(tmp_path, content, notes := RecordingReporter()) == [
        [t] for *_, t in DISPLAYED_TEXTS
    ]
    assert not notes


@WRITERS
def test_formatted_ids_and_texts_reach_the_records(tmp_path, write):
    content = write([["id", "image", "caption"], [(7, "00000"), "a.jpg", (0.15, "0%")]])
    (record,) = read_files(tmp_path, {"book": content}, ["a.jpg"])
    assert (record.id, record.captions) == ("00007", ("15%",))


def test_ods_cells_are_read_as_displayed_without_comments(tmp_path):
    content = write_ods(
        """<table:table-row>
        <table:table-cell office:value-type="float" office:value="7"><t:p>00007</t:p>
        </table:table-cell>
        <table:table-cell table:number-columns-repeated="2"/>
        <table:table-cell office:value-type="time" office:time-value="PT10H30M"><t:p>10:30</t:p>
        </table:table-cell>
        <table:table-cell office:value-type="float" office:value="123456789012">
        <t:p>1.23457E+11</t:p></table:table-cell>
        <table:table-cell office:value-type="string">
        <office:annotation><t:p>Check this.</t:p></office:annotation>
        <t:p>A<t:s/><t:span>red</t:span> door.</t:p><t:p>Closed.</t:p></table:table-cell>
        </table:table-row>"""
    )
    expected = ["00007", "", "", "10:30", "123456789012", "A red door.\nClosed."]
    assert read_cells(tmp_path, content) == [expected]


def test_1904_dates_rich_text_and_escapes_are_decoded(tmp_path):
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"date_1904": True}) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, 1, book.add_format({"num_format": "yyyy-mm-dd"}))
        sheet.write_rich_string(0, 1, "A ", book.add_format({"bold": True}), "red", " door.")
        sheet.write_row(0, 2, ["one\rtwo", "tile_x0010_y0020", True])
    expected = ["1904-01-02", "A red door.", "one\rtwo", "tile_x0010_y0020", "TRUE"]
    assert read_cells(tmp_path, buffer.getvalue()) == [expected]


@pytest.mark.parametrize(
    ("cell", "expected_text", "expected_note"),
    [
        ((45000, "mm-dd-yy"), "2023-03-15", "cannot be determined"),  # built-in short date
        ((45000, "[$-407]d. mmmm yyyy"), "2023-03-15", "cannot be determined"),
        ((45000, "[$-F800]dddd, mmmm dd, yyyy"), "2023-03-15", "cannot be determined"),
        ("=A1&A1", "", "no stored result"),
        ("#REF!", "", "error values"),
    ],
)
def test_cells_with_unknown_displayed_text_are_reported(
    tmp_path, cell, expected_text, expected_note
):
    rows = read_cells(tmp_path, write_xlsx([["a", cell, "b"]]), notes := RecordingReporter())
    assert rows == [["a", expected_text, "b"]]
    assert len(notes) == 1 and "B1" in notes[0] and expected_note in notes[0]


def test_xls_with_an_embedded_zip_archive_is_a_workbook(tmp_path):
    content = write_xls(TABLE) + write_xlsx([["theme"]]).ljust(8192, b"\0")
    assert zipfile.is_zipfile(io.BytesIO(content))
    assert read_cells(tmp_path, content) == TABLE


def write_xls_with_string_table(transform):
    """Replace the string table's record with `transform(data)`, which must have the same size."""
    content = write_xls([["x" * 9, 7]])
    data = struct.pack("<IIHB", 1, 1, 9, 0) + b"x" * 9
    record = struct.pack("<HH", 0xFC, len(data)) + data
    assert record in content and len(transform(data)) == len(record)
    return content.replace(record, transform(data))


def test_xls_that_xlrd_rejects_is_read_and_its_uncertain_cells_are_reported(tmp_path):
    def split_emoji(data):
        first = struct.pack("<HH", 0xFC, 13) + data[:8] + b"\2\0\1" + b"\x3d\xd8"
        return first + struct.pack("<HH", 0x3C, 3) + b"\1\x00\xde"

    rows = read_cells(
        tmp_path, write_xls_with_string_table(split_emoji), notes := RecordingReporter()
    )
    assert rows[0][1] == "7" and "character in A1" in notes[0] and "text of B1" in notes[1]


def test_rust_panic_becomes_an_error_that_names_the_file(tmp_path, capfd):
    def truncate_rich_text_header(data):
        first = struct.pack("<HH", 0xFC, 11) + data[:8] + b"\1\0\x08"
        return first + struct.pack("<HH", 0xFFF, 5) + bytes(5)

    content = write_xls_with_string_table(truncate_rich_text_header)
    with pytest.raises(BaseException) as panic:
        CalamineWorkbook.from_filelike(io.BytesIO(content))
    assert not isinstance(panic.value, Exception) and capfd.readouterr().err
    with pytest.raises(CapcliError, match="book cannot be read as a workbook"):
        read_cells(tmp_path, content)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("write", [write_xlsx, write_xlsb])
@pytest.mark.parametrize(("far_text", "max_bytes"), [(" ", 2**20), ("total", 2**25)])
def test_far_cell_allocates_no_dense_sheet(tmp_path, write, far_text, max_bytes):
    cells = {(r, c): text for r, row in enumerate(TABLE) for c, text in enumerate(row)}
    content = write(cells | {(1_048_575, 22): far_text})
    tracemalloc.start()
    try:
        rows = read_cells(tmp_path, content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [row[:2] for row in rows[:2]] == TABLE and peak_bytes < max_bytes
    assert len(rows) == (1_048_576 if far_text.strip() else 2)


def test_repeated_blank_ods_rows_are_not_materialized(tmp_path):
    row = """<table:table-row table:number-rows-repeated="{}"><table:table-cell
        table:number-columns-repeated="{}" office:value-type="string"><t:p>{}</t:p>
        </table:table-cell></table:table-row>"""
    content = write_ods(row.format(2, 1, "a") + row.format(1_048_574, 1024, "<t:s/>"))
    assert read_cells(tmp_path, content) == [["a"], ["a"]]


@pytest.mark.parametrize("suffix", ["xlsx", "ods"])
def test_row_of_merged_cells_is_read_once(tmp_path, suffix):
    rows = [*TABLE, [None, None], ["b.jpg", "A cat."]]
    content = build_workbook(suffix, {"Data": rows}, [(1, 0, 2), (1, 1, 2)])
    records = read_files(tmp_path, {"book": content}, ["a.jpg", "b.jpg"])
    assert [record.captions for record in records] == [("A dog.",), ("A cat.",)]
