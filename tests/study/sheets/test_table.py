"""Files as people save them give the numbers of a clean file, or a message that names the cause."""

import csv
import datetime
import io
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchal.study import Sheet
from torchal.study.sheets import formats
from torchal.study.sheets.headers import Request
from torchal.study.sheets.numerals import rounded_copies
from torchal.study.sheets.rows import Layout
from torchal.study.sheets.table import Table

CLEAN = "dose,réponse,note\n0,97.25,\n3.125,1234.5,trübe µ\n12.5,-1.5,\n"
VALUES = [(0.0, 97.25, ""), (3.125, 1234.5, "trübe µ"), (12.5, -1.5, "")]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
ROWS = [["dose", "réponse", "note"], *map(list, VALUES)]

fuzzed = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def columns(source, names):
    return Table(source, Request(names))


def read(source):
    table = Table(
        source, Request(["dose", "réponse"], ["note"], response="réponse", settings=["dose"])
    )
    cells = [[table.number(row, n) for n in ("dose", "réponse")] for row in range(len(table))]
    table.raise_faults()
    return [(float(x), float(y), table.text(row, "note")) for row, (x, y) in enumerate(cells)]


def workbook(**worksheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in worksheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    book.save(stream)
    return stream.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234,5", "1.234,5"),
    "thousands spaces": GERMAN.replace("1234,5", "1\N{NO-BREAK SPACE}234,5"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "a mark for each column": "dose;réponse;note\n0;97,25\n3.125;1234,5;trübe µ\n12.5;-1,5\n",
    "tabs": CLEAN.replace(",", "\t"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": GERMAN.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "Windows-1252": GERMAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a title": "Plate 3, read on Monday; dose in µM\n\n" + CLEAN,
    "a row of units": CLEAN.replace("\n0,", "\nµM,mV,\n0,"),
    "a note below": CLEAN + "Read on 4 May,,\n",
    "sep=": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n3", "\n\n,,\n  \n3") + ",,\n\n",
    "case and spaces": CLEAN.replace("dose,réponse", " DOSE , Réponse "),
    "units in the header": CLEAN.replace("dose", "Dose (µM)"),
    "a full stop before the unit": CLEAN.replace("dose", "Dose. (µM)"),
    "decomposed accents": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "an exponent and a true minus": CLEAN.replace("12.5,-", "1.25E+01,\N{MINUS SIGN}"),
    "all quoted": "".join('"' + line.replace(";", '";"') + '"\n' for line in GERMAN.splitlines()),
    "trailing commas": CLEAN.replace("\n", ",\n").replace("note,", "note"),
    "xlsx": workbook(data=ROWS),
    "xlsx with notes first": workbook(notes=[["Read me"]], data=[["Title"], [], *ROWS]),
    "xlsx of text": workbook(data=[line.split(";") for line in GERMAN.splitlines()]),
}


@pytest.mark.parametrize("form", SAME)
def test_every_way_of_saving_gives_the_same_numbers(saved, form):
    assert read(saved(SAME[form])) == VALUES


def test_frames_and_dicts_are_tables_too():
    frame = pd.DataFrame(VALUES, columns=ROWS[0])
    assert read(frame) == read({name: np.array(frame[name]) for name in frame}) == VALUES


@pytest.mark.parametrize(("name", "encoding"), [("доза", "cp1251"), ("濃度", "cp932")])
def test_another_code_page_is_asked_for_and_then_read(saved, name, encoding):
    path = saved(f"{name};y\n0,5;2\n".encode(encoding))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        columns(path, [name])
    assert columns(Sheet(path, encoding=encoding), [name]).number(0, name) == Decimal("0.5")


@pytest.mark.parametrize("note", ["µ", "°", "± 5", "有沉淀", "мутный"])
def test_a_little_unicode_among_many_numbers_is_not_taken_for_a_code_page(saved, note):
    rows = "".join(f"{row / 7:.2f},{row},\n" for row in range(30_000))
    assert read(saved(f"dose,réponse,note\n{rows}1,2,{note}\n"))[-1] == (1, 2, note)


def test_a_single_column_keeps_its_decimal_commas(saved):
    rows = Layout(["dose"], {}, "y").read_settings(saved("dose\n0,5\n12\n"))
    assert rows == [{"dose": 0.5}, {"dose": 12.0}]


def test_a_plan_may_run_along_its_rows(saved):
    rows = Layout(["dose"], {}, "y").read_settings(saved("dose,0.5,12\nreplicates,1,2\n"))
    assert rows == [{"dose": 0.5}, {"dose": 12.0}, {"dose": 12.0}]


def test_names_that_differ_only_in_case_keep_their_own_columns(saved):
    table = columns(saved("t,T\n1,2\n"), ["T", "t"])
    assert (table.text(0, "t"), table.text(0, "T")) == ("1", "2")
    with pytest.raises(ValueError, match="'T'"):
        columns(saved("t,y\n1,2\n"), ["t", "T"])


@pytest.mark.parametrize(
    ("content", "as_point", "as_comma"),
    [
        ("dose;réponse\n1;1,234\n", 1234, 1.234),
        ("dose;réponse\n1;1.234\n", 1.234, 1234),
        ("dose;réponse\n0,5;1.234\n", 1.234, 1234),
        ('dose,réponse\n0.5,"1,234"\n', 1234, 1.234),
    ],
)
def test_a_number_with_two_readings_is_never_guessed(saved, content, as_point, as_comma):
    path = saved(content)
    with pytest.raises(ValueError, match=r"row 2, column réponse: .* 1.234 or 1234; .*decimal="):
        read(path)
    assert [read(Sheet(path, mark))[0][1] for mark in ".,"] == [as_point, as_comma]


REFUSED = {
    "is empty": b"",
    "no rows below": "dose,réponse\n",
    r"no column named 'réponse'.*\['dose', 'answer'\]": "Title\ndose,answer\n1,2\n",
    "unclear which column is 'dose'": "dose,dose,réponse\n1,2,3\n",
    "row 3: it has 4 cells .* decimal commas": "dose,réponse,note\n1,2,\n0.5,97,2,\n",
    "line 3: .* quotation mark": 'dose,réponse,note\n1,2,\n2,3,"open\n3,4,\n',
    "row 4: 'Mean' looks like a summary": "well,dose,réponse\nA,1,2\nB,3,4\nMean,2,7\nSD,1,1\n",
    "'85%' .* percent": "dose,réponse\n1,85%\n",
    "'10²' is not a number": "dose,réponse\n10²,1\n",
    "'1e999' is not a number": "dose,réponse\n1e999,1\n",
    "'1_0' is not a number": "dose,réponse\n1_0,1\n",
    "'#DIV/0!' is not a number": workbook(a=[ROWS[0], [1, "#DIV/0!"]]),
    "so that the formula has a value": workbook(a=[ROWS[0], [1, "=A2*2"]]),
    "'2027-05-12.*' is not a number": workbook(a=[ROWS[0], [datetime.date(2027, 5, 12), 1]]),
    r"several worksheets, \['a', 'b'\]": workbook(a=ROWS, b=ROWS),
    "cannot be read as a workbook": workbook(a=ROWS)[:900],
    "with no password": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(saved, cause):
    with pytest.raises(ValueError, match=cause):
        read(saved(REFUSED[cause]))


def test_a_worksheet_can_be_chosen(saved):
    assert read(Sheet(saved(workbook(a=ROWS[:2], b=ROWS)), worksheet="B")) == VALUES


def test_a_cell_shown_as_a_percentage_is_not_taken_for_a_fraction(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(ROWS[0])
    book.active.append([1, 0.85])
    book.active["B2"].number_format = "0.0%"
    book.save(tmp_path / "data.xlsx")
    with pytest.raises(ValueError, match="'85%'"):
        read(tmp_path / "data.xlsx")


def test_all_bad_cells_are_reported_at_once_with_the_spreadsheets_row_numbers(saved):
    with pytest.raises(ValueError, match="3 problems") as caught:
        read(saved("Title\n\ndose,réponse\nabc,1\n\n2,3\n,1..2\n"))
    places = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]]
    assert places == [
        "data.csv, row 4, column dose",
        "data.csv, row 7, column dose",
        "data.csv, row 7, column réponse",
    ]


def test_oversized_files_are_refused_before_they_are_parsed(saved, tmp_path):
    with saved(CLEAN).open("ab") as file:
        file.truncate(65 * 2**20)
    with pytest.raises(ValueError, match="limit of 64 MB"):
        read(tmp_path / "data.csv")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as z:
        for part in range(257):
            z.writestr(f"xl/worksheets/sheet{part}.xml", bytes(2**20))
    with pytest.raises(ValueError, match="unpacks to more than the limit of 256 MB"):
        read(tmp_path / "packed.xlsx")
    with pytest.raises(ValueError, match="limit of 1,048,576"):
        read(saved(CLEAN + "\n" * 2**20))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (["0.0488281", "0.390625", "12.5"], [True, True, True]),
        (["4.88E-02", "3.91E-01", "1.25E+01"], [True, True, True]),
        (["0.05", "0.39", "12.50"], [True, True, True]),
        (["0.05", "0.390625", "12.5"], [False, True, True]),
        (["0", "0", "12"], [True, True, True]),
        (["0", "0", "10"], [False, False, False]),
        (["0.05", "0.39", "12.40"], [True, True, False]),
    ],
)
def test_rounding_by_a_spreadsheet_is_told_from_a_changed_setting(shown, expected):
    pairs = list(zip(map(Decimal, shown), [0.048828125, 0.390625, 12.5], strict=True))
    assert rounded_copies(pairs, digits=3) == expected


def test_a_whole_number_is_a_rounded_copy_only_if_it_is_long():
    pairs = [("1563", 1562.5), ("1.56E+03", 1562.5), ("156", 156.25), ("0e999", 1.0)]
    found = [rounded_copies([(Decimal(shown), known)], digits=3) for shown, known in pairs]
    assert found == [[True], [True], [False], [False]]


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_text_never_becomes_a_formula_and_comes_back_as_it_was(saved, tmp_path, name):
    texts = ["=1+1", "+S9", "-S9", "@SUM(A1)", "'=quoted", "it's"]
    rows = [["=dose", "x"], *([text, -1.5] for text in texts)]
    path = saved(formats.sheet_bytes(tmp_path / name, rows), name)
    if name.endswith(".csv"):
        written = list(csv.reader(io.StringIO(path.read_text())))
        assert not any(row[0][0] in "=+-@" for row in written)
        assert written[1][1] == "-1.5"
    else:
        assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}
    assert columns(path, ["=dose"]).columns["=dose"] == texts


@fuzzed
@given(
    st.lists(st.floats(-1e12, 1e12).map(lambda x: round(x, 3)), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["{!r}", "{:,.3f}", "{:.15E}"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_numbers_are_read_rightly_or_called_ambiguous(
    saved, values, delimiter, mark, form, encoding
):
    swap = str.maketrans(".,", ",." if mark == "," else ".,")
    texts = [form.format(value).translate(swap) for value in values]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows(
        [ROWS[0][:2], *zip(texts, texts, strict=True)]
    )
    path = saved(stream.getvalue().encode(encoding))
    try:
        found = read(path)
    except ValueError as error:
        found = read(Sheet(path, mark)) if "could be" in str(error) else []
    assert [row[1] for row in found] == pytest.approx(values, rel=1e-14)


@fuzzed
@given(
    st.sampled_from(list(SAME.values())),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), max_size=4),
)
def test_a_damaged_file_gives_finite_numbers_or_a_message_with_its_name(saved, content, edits):
    content = bytearray(content.encode() if isinstance(content, str) else content)
    for share, length, new in edits:
        place = int(share * len(content))
        content[place : place + length] = new
    try:
        outcome = read(saved(bytes(content)))
    except ValueError as error:
        outcome = str(error)
    assert "data.csv" in outcome or np.isfinite([row[:2] for row in outcome]).all()


@fuzzed
@given(
    st.lists(st.text("01259.,-e _'", max_size=7) | st.from_regex(r"\A[0-9]{1,3}[.,][0-9]{3}\Z")),
    st.sampled_from(",;\t"),
    st.sampled_from([None, ".", ","]),
)
def test_a_column_read_at_once_agrees_with_its_cells_read_one_by_one(saved, texts, delimiter, mark):
    stream = io.StringIO()
    rows = [["x", "y"], *([text, 1] for text in [*texts, "7"])]
    csv.writer(stream, delimiter=delimiter).writerows(rows)
    table = columns(Sheet(saved(stream.getvalue()), mark), ["x", "y"])
    *others, last = table.plain_numbers("x")
    assert last == 7
    for row, value in enumerate(others):
        assert np.isnan(value) or value == float(table.number(row, "x"))


def test_thousands_in_a_german_tab_file_are_not_taken_for_decimals(saved):
    table = columns(saved(b"dose\tcount\n1.125\t950\n2\t1.137\n"), ["dose", "count"])
    assert (table.number(0, "dose"), table.number(1, "count")) == (Decimal("1.125"), None)
    with pytest.raises(ValueError, match=r"1\.137 or 1137"):
        table.raise_faults()
