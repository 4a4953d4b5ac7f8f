"""One table, saved in each way that people save it, gives the same rows."""

import csv
import datetime
import io
import os
import shutil
import subprocess
import threading
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.files import headers, workbook
from outrider.files.records import read_records
from outrider.files.wanted import Wanted

PROMPT = Wanted({"prompt", "messages"})
TABLE = [
    ["ID", "Prompt", "Price"],
    ["007", "Why is the sky blue, really?", "24.5"],
    ["a2", 'A naïve café with a "best" dish\nfor 5 €', "1200"],
    ["a3", '"Best of all; Grüße', "3"],
    ["a4", 'A crack of 5"', "7.25"],
]
ROWS = [dict(zip(("id", "prompt", "price"), row, strict=True)) for row in TABLE[1:]]
UNTIDY = [["Our prompts", "", ""], [""] * 3, *TABLE[:3], [""] * 3, *TABLE[3:], [""] * 3]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, wanted=PROMPT, sheet=None):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    records = list(read_records(Path(name), wanted, sheet))
    assert not any(record.problem for record in records)
    return [record.fields for record in records]


def prompts(*arguments):
    return [row["prompt"] for row in read(*arguments)]


def write_workbook(**sheets):
    with xlsxwriter.Workbook("in.xlsx") as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            if title == "hidden":
                sheet.hide()


@pytest.mark.parametrize("name", ["in.csv", "in.tsv", "IN.TXT", "in.tab"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_reads_alike_whatever_its_suffix_separator_and_encoding(name, delimiter):
    for rows in (TABLE, UNTIDY):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
            assert read(name, text.getvalue().encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('1\t"Best" lamp\n2\t"Fine"', ['"Best" lamp', '"Fine"']),
        ('1\t"Best lamp\n\n2\tfine\n', ['"Best lamp', "fine"]),
        ('1\t"Best lamp\n2\ta 5" crack\n3\tsize 5"', ['"Best lamp', 'a 5" crack', 'size 5"']),
        ('"1"\t"two\nlines"\n2\t"a\ttab"', ["two\nlines", "a\ttab"]),
        ('1\t"def f():\n\treturn 1"', ["def f():\n\treturn 1"]),
        ('1\t"Sum ""up"":\na\t1\t2"', ['Sum "up":\na\t1\t2']),
    ],
    ids=range(6),
)
def test_a_quote_in_a_tsv_is_text_or_opens_a_cell_as_the_file_shows(content, expected):
    assert prompts("in.tsv", f"id\tprompt\n{content}") == expected


@given(st.lists(st.text('"a ', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6))
def test_a_tsv_without_quoting_never_loses_a_row(tmp_path_factory, cells):
    content = "id\tprompt\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))
    try:
        rows = read(tmp_path_factory.mktemp("tsv") / "in.tsv", content)
    except OutriderError as error:
        assert "line" in str(error) and any(cell.startswith('"') for cell in cells)
    else:
        assert [row["id"] for row in rows] == list(map(str, range(len(cells))))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.tsv", 'id\tprompt\n1\t"Best\n2\tfine\n3\tsize 5"', "line 2, has a cell that starts"),
        ("in.txt", 'prompt\n"Best\nfine\nsize 5"', "line 2, has a cell that starts"),
        ("in.tsv", 'id\tprompt\n1\t"two\nlines"\n2\t"Best" lamp', "line 4, .* Check its quotes"),
        ("in.txt", "id\tquestion\n1\tWhy?\n2\tHow?", "Its columns are: id, question"),
        ("in.txt", "id,question\n1,Why?\n2,How?", "Its columns are: id, question"),
        ("in.txt", "Why?\nprompt\nHow?", "line 2, may be a table's header or a prompt"),
        ("in.xlsx", "id,prompt\n1,a", "as a workbook .* Save it again"),
        ("in.tsv", 'id\tprompt\tnote\n1\t"Best TV\tit is 55"', "line 2, .* separate cells"),
        ("in.tsv", 'id\tprompt\tnote\n1\t"A\tx\n2\tsay ""\n3\tend"\tz', "line 2, has a cell"),
        ("in.jsonl.gz", "", "is compressed"),
    ],
    ids=range(10),
)
def test_a_file_that_could_mean_two_things_is_refused_with_the_cause(name, content, cause):
    with pytest.raises(OutriderError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Hi, you", "Bye, now"],
        ["Why?", "Define: system, prompt, user", "How?"],
        ['"To be', "or not", 'to be"'],
        ["f(a,b)", "g(c,d)"],
        ["1,000 or more?", "2,000 or less?"],
        ["Translate:\tsky", "Why?", "How?"],
        ["Write a reply that is polite, prompt, and short.", "List red, green, and blue."],
        ["1.\tWhy is the sky blue?", "2.\tHow?", "3.\tWhen?"],
    ],
    ids=range(8),
)
def test_lines_of_prompts_are_not_taken_for_a_table(lines):
    assert prompts("in.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize("name", ["in.csv", "in.txt"])
def test_spaces_after_the_commas_do_not_undo_the_quotes(name):
    assert prompts(name, '"id", "prompt", "x"\n1, "Hello, there", 2') == ["Hello, there"]


def test_one_column_in_a_text_file_loses_its_header():
    assert prompts("in.txt", 'Prompt\r\nOne, two,\r\n"A ""b"""\r\n') == ["One, two,", 'A "b"']
    assert read("in.txt", "Review\nfine", Wanted({"review"})) == [{"review": "fine"}]


def test_a_table_may_come_through_a_pipe():
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_text, args=["id\tprompt\n1\ta\n"])
    writer.start()
    assert prompts("pipe") == ["a"]
    writer.join()


def test_a_huge_cell_costs_a_small_multiple_of_its_size(monkeypatch):
    cell, parsed, row_at = "some words, here" * 900_000, [], headers._row_at

    def counting(lines, *arguments):
        parsed.append(sum(map(len, lines)))
        return row_at(lines, *arguments)

    monkeypatch.setattr(headers, "_row_at", counting)
    Path("in.csv").write_text(f'id,prompt\n1,a\n2,"{cell}"\n3,b\n')
    tracemalloc.start()
    try:
        lengths = [len(row.fields["prompt"]) for row in read_records(Path("in.csv"), PROMPT)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths == [1, len(cell), 1] and peak < 10 * len(cell)
    assert max(parsed) < len(cell) / 10


@pytest.mark.parametrize("rows", [TABLE, UNTIDY, [["", *row] for row in UNTIDY]], ids=range(3))
def test_a_workbook_gives_the_same_rows_from_the_sheet_that_has_them(rows):
    write_workbook(notes=[["Read me"]], empty=[], data=rows, hidden=TABLE)
    assert read("in.xlsx") == ROWS


def test_two_sheets_with_the_columns_need_a_choice():
    write_workbook(May=TABLE, June=TABLE[:2])
    with pytest.raises(OutriderError, match=r"several sheets: May, June\. .* --sheet"):
        read("in.xlsx")
    assert read("in.xlsx", sheet="june") == ROWS[:1]
    with pytest.raises(OutriderError, match=r"no sheet named July\. Its sheets are: May, June"):
        read("in.xlsx", sheet="July")
    with pytest.raises(OutriderError, match=r"sheet May, has no column named q\. .* ID, Prompt"):
        read("in.xlsx", wanted=Wanted({"q"}))


def test_a_workbooks_cells_become_the_text_that_they_stand_for():
    cells = [
        (7, "General", "7"),
        (0.1 + 0.2, "0.0", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (123, "00000", "00123"),
        (12345678, "00000\\-0000", "01234-5678"),
        (0.07, "0%", "7%"),
        (7, '0"%"', "7"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 1, 2), "d/m/yy", "2026-01-02"),
        (datetime.datetime(2026, 1, 2, 3, 4), "d/m/yy h:mm", "2026-01-02 03:04:00"),
        (datetime.time(3, 4), "h:mm", "03:04:00"),
        (datetime.timedelta(hours=27), "[h]:mm", "27:00:00"),
        ("two\r\nlines", "General", "two\nlines"),
        ("First_x0020_Name", "General", "First_x0020_Name"),
        (12.5, "0.00_%", "12.5"),
    ]
    with xlsxwriter.Workbook("in.xlsx") as book:
        (sheet := book.add_worksheet()).write(0, 0, "prompt")
        for number, (value, format, _) in enumerate(cells, 1):
            sheet.write(number, 0, value, book.add_format({"num_format": format}))
        sheet.write_formula(len(cells) + 1, 0, '="a"&"b"', value="ab")
    assert prompts("in.xlsx") == [*(text for *_, text in cells), "ab"]


def test_a_formula_that_was_never_calculated_is_not_taken_for_an_empty_cell():
    book = openpyxl.Workbook()
    for row in (["prompt", "topic"], ["Why?", '=UPPER("sky")']):
        book.active.append(row)
    book.save("in.xlsx")
    with pytest.raises(OutriderError, match="cell B2, has a formula without its result"):
        read("in.xlsx")
    write_workbook(data=[["prompt"], ['=UPPER("sky")']])  # this library stores 0
    with pytest.raises(OutriderError, match="cell A2, has a formula without its result"):
        read("in.xlsx")


def test_a_formulas_error_fails_its_row_if_that_cell_is_needed():
    book = openpyxl.Workbook()
    for row in (["prompt", "note"], ["#N/A", "a"], ["Why?", "#REF!"]):
        book.active.append(row)
    book.save("in.xlsx")
    problems = [record.problem for record in read_records(Path("in.xlsx"), PROMPT)]
    assert problems == ["has the error #N/A in prompt.", ""]


def test_a_workbook_that_understates_its_size_is_read_whole_up_to_our_limit(monkeypatch):
    write_workbook(data=TABLE)
    with zipfile.ZipFile("in.xlsx") as right, zipfile.ZipFile("wrong.xlsx", "w") as wrong:
        assert b'ref="A1:C5"' in right.read("xl/worksheets/sheet1.xml")
        for name in right.namelist():
            wrong.writestr(name, right.read(name).replace(b'ref="A1:C5"', b'ref="A1:B2"'))
    assert read("wrong.xlsx") == ROWS
    monkeypatch.setattr(workbook, "LARGEST_WORKBOOK", 1000)
    with pytest.raises(OutriderError, match="unpacks to more than 1 kB"):
        read("in.xlsx")


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize(
    ("suffix", "options"),  # the separator's and the quote's code, and the character set's
    [("xlsx", ""), ("csv", "44,34,1"), ("csv", "59,34,76"), ("txt", "9,34,65535")],
)
def test_what_libreoffice_saves_gives_the_same_rows(tmp_path, suffix, options):
    write_workbook(data=UNTIDY)
    format = f"{suffix}:Text - txt - csv (StarCalc):{options}" if options else suffix
    command = ["soffice", f"-env:UserInstallation={tmp_path.as_uri()}/profile", "--headless"]
    subprocess.run([*command, "--convert-to", format, "--outdir", "saved", "in.xlsx"], check=True)
    assert read(f"saved/in.{suffix}") == ROWS
