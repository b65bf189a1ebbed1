"""Every number of a table is fitted, or left out and listed, or stops the command."""

import csv
import datetime
import io
import json
import statistics
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchal.study.fit_table import fit_table
from torchal.study.sheets import formats
from torchal.study.sheets.cells import Limit, limit_of
from torchal.study.sheets.readings import read_responses
from torchal.study.sheets.rows import Layout
from torchal.study.sheets.table import Table

X = [0.5, 1.5, 4, 8]
Y = [[1.13, 0.94, 1.27], [2.21, 1.92, 2.48], [5.06, 4.77, 4.85], [9.12, 8.68, 9.35]]
PAIRS = sorted((x, y) for x, row in zip(X, Y, strict=True) for y in row)
LONG = "".join(f"{x},{y}\n" for x, y in PAIRS)


@pytest.fixture
def fit(tmp_path):
    def run(content, surface="y ~ x", **options):
        if isinstance(content, str):
            (tmp_path / "data.txt").write_text(content, encoding="utf-8")
            content = tmp_path / "data.txt"
        return fit_table(content, {"model": {"surface": surface}}, **options)

    return run


def pairs(fitted):
    fit, measured = fitted.fit, fitted.fit.censored == 0
    return sorted(zip(fit.x[measured, 0].tolist(), fit.y[measured].tolist(), strict=True))


def wide(header, extra=lambda row: []):
    rows = ([x, *row, *extra(row)] for x, row in zip(X, Y, strict=True))
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


@st.composite
def layouts(draw):
    """The rows of one table, in a random mix of layouts, and how to save them."""
    kind = draw(st.sampled_from(["xlsx", ",", ";", "\t", " "]))
    has_gaps = kind != " "
    side_by_side = draw(st.booleans())
    if side_by_side:
        headings = [["y"] * 3, ["y_1", "y_2", "y_3"], ["y", "y.1", "y.2"], ["y", "y2", "y3"]]
        names = draw(st.sampled_from(headings + [["y", "", ""]] * has_gaps))
        rows = [[x, *row] for x, row in zip(X, Y, strict=True)]
    else:
        names, once = ["y"], has_gaps and draw(st.booleans())
        rows = [["" if once and place % 3 else x, y] for place, (x, y) in enumerate(PAIRS)]
    rows = [[f"s{place}", *row, 0] for place, row in enumerate(rows)]
    # Rows that hold no reading, at a setting of their own.
    for cell, flag in draw(
        st.lists(st.sampled_from([(".", 0), ("77.5*", 0), ("OVER", 0), (0, 1)]), max_size=1)
    ):
        rows.append(["t1", 20, *[cell] * len(names), flag])
    if rows[-1][0] != "t1" and draw(st.booleans()):
        label, statistic = draw(
            st.sampled_from([("Keskiarvo", np.mean), ("合計", sum), ("Écart", statistics.stdev)])
        )
        numbers = [[row[place] for row in rows] for place in range(2, 2 + len(names))]
        rows.append(
            [label, "" if has_gaps else "NA", *(round(float(statistic(n)), 4) for n in numbers), 0]
        )
    rows.insert(0, ["sample", "x", *names, "MDV"])
    if draw(st.booleans()):
        rows = list(map(list, zip(*rows, strict=True)))
    elif kind in "\t " and draw(st.booleans()):
        rows = [rows[0], *([f"r{place}", *row] for place, row in enumerate(rows[1:]))]
    if draw(st.booleans()):
        rows = [["Assay of 4 May"], [], *rows]
    return rows, kind, kind == ";" and draw(st.booleans())


@settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(layouts())
def test_any_mix_of_layouts_gives_the_same_fit(fit, tmp_path, layout):
    rows, kind, decimal_commas = layout
    if kind == "xlsx":
        content = tmp_path / "data.xlsx"
        content.write_bytes(formats.sheet_bytes(content, rows))
    elif kind == " ":
        content = "".join("".join(f"{cell:>11}" for cell in row) + "\n" for row in rows)
    else:
        stream = io.StringIO()
        mark = "," if decimal_commas else "."
        spelt = [
            [str(c).replace(".", mark) if isinstance(c, float) else c for c in row] for row in rows
        ]
        csv.writer(stream, delimiter=kind, lineterminator="\n").writerows(spelt)
        content = stream.getvalue()
    fitted = fit(content)
    assert pairs(fitted) == PAIRS
    slope, intercept = np.polyfit(*zip(*PAIRS, strict=True), 1)
    assert fitted.as_json()["parameters"] == pytest.approx({"Intercept": intercept, "x": slope})


def with_means():
    blocks = (
        "".join(f"{x},{n},{y}\n" for n, y in enumerate(row))
        + f"{x},Gem.,{np.mean(row):.3f}\n{x},Afw.,{statistics.stdev(row):.3f}\n"
        for x, row in zip(X, Y, strict=True)
    )
    return "x,rep,y\n" + "".join(blocks)


def after_each_block(summary, x=lambda x, place: x):
    blocks = (
        "".join(f"S{n},{x(dose, n)},{y}\n" for n, y in enumerate(row)) + summary(dose, row) + "\n"
        for dose, row in zip(X, Y, strict=True)
    )
    return "sample,x,y\n" + "".join(blocks)


SIZES = ["small", "average", "large"] * 4
NAMED = "w,x,y\n" + "".join(f"A{n},{x},{y}\n" for n, (x, y) in enumerate(PAIRS))


def moments(row):
    return [round(np.mean(row), 3), round(statistics.stdev(row), 3)]


SAME = {
    "unheaded means and sds": (wide("x,y,,,,", moments), "Not in the model: column E, column F"),
    "numbers under the heading": (wide("x,y,,\n,1,2,3"), "Left out as a heading: row 2"),
    "a heading above the header": (wide(",y,,\nx,Rep A,Rep B,Rep C"), "Read as replicates"),
    "units after the numbers": (wide("x,Y 1 (mV),Y 2 (mV),Y 3 (mV)"), "Read as replicates"),
    "a mean and an sd after each block": (with_means(), "a summary: rows 5, 6, 10, 11, 15"),
    "a median after each block": (
        after_each_block(lambda x, row: f"Mediaan {x},{x},{np.median(row)}"),
        "a summary: rows 5, 9, 13, 17",
    ),
    "a bare mean under a setting written once": (
        after_each_block(lambda x, row: f",,{np.mean(row):.5f}", lambda x, n: "" if n else x),
        "a summary: rows 5, 9, 13, 17",
    ),
    "a table of means below": (
        NAMED + "".join(f"Medel,{x},{np.mean(row):.2f}\n" for x, row in zip(X, Y, strict=True)),
        "a summary: rows 14, 15, 16, 17",
    ),
    "a mean on top": (NAMED.replace("\n", "\nMedia,3.5,4.315\n", 1), "a summary: row 2"),
    "a count alone": (NAMED + "n,12,12\n", "a summary: row 14"),
    "a row commented out": ("# x y\n" + LONG.replace(",", " ") + "# 9 99\n", "a comment: row 14"),
    "counts in brackets": (wide("x,y (rep 1),y (rep 2),y (rep 3)"), "Read as replicates"),
    "facts above the header": (wide("Date,4 May,Operator,Ann\nx,y,y,y"), "Read as replicates"),
    "a category called average": (
        "size,x,y\n" + "".join(f"{s},{x},{y}\n" for s, (x, y) in zip(SIZES, PAIRS, strict=True)),
        "12 rows",
    ),
    "signs in a column": ("x,sign,y\n" + LONG.replace(",", ",,") + "0.1,<,0.9\n", "1 censored"),
    "an unlabelled mean": (f"x,y\n{LONG},4.31\n", "a summary: row 14"),
    "a count, and then a short mean": (
        "w,x,y\n"
        + "".join(f"A{n},{x},{y}\n" for n, (x, y) in enumerate(PAIRS))
        + "Antal,12,12\nMedel,3.5,4.3\n",
        "a summary: rows 14, 15",
    ),
    "two files joined": ("x,y\n" + LONG.replace("\n4,", "\nx,y\n4,", 1), "a heading: row 8"),
    "another table below": (f"x,y\n{LONG}\nslope,offset\n1.1,0.4\n", "another table: rows 15, 16"),
    "R's row names": (
        '"x" "y" "note"\n' + "".join(f'"{n}" {x} {y} ""\n' for n, (x, y) in enumerate(PAIRS)),
        "12 rows",
    ),
    "aligned headings with units": ("x (h)    y (mg/L)\n" + LONG.replace(",", "     "), "12 rows"),
    "NumPy's header": ("# x y\n" + LONG.replace(",", " "), "12 rows"),
    "a number that is no replicate": ("x,y,y2\n" + LONG.replace("\n", ",7\n"), "the model: y2"),
    "a column of exclusions": ("x,y,Exclude\n" + LONG.replace("\n", ",no\n") + "3,9,x\n", "row 14"),
}


@pytest.mark.parametrize("form", SAME)
def test_the_readings_are_found_and_the_rest_is_listed(fit, form):
    content, said = SAME[form]
    assert pairs(fitted := fit(content)) == PAIRS
    assert said in str(fitted)


REFUSED = {
    "'24h', '48h', '72h' set them apart": wide("x,y (24h),y (48h),y (72h)"),
    "'mV', '%' set them apart": wide("x,y1 (mV),y2 (mV),y3 (%)"),
    "'Drug 1', 'Drug 2' set them apart": wide(",Drug 1,,Drug 2\nx,y,y,y"),
    "'A', 'B', 'C' set them apart": wide("x,y,,\n,A,B,C"),
    "'24', '48', '72' set them apart": wide(",y,,\nx,24,48,72"),
    "'x', 'x.1' set them apart": wide("x,y,x.1,y.1"),
    "no column named": "".join(f"{name},1,2,3,4,5,6\nA,3,1,4,1,5,9\n" for name in "xy"),
    "row 15: another table begins": f"x,y\nDrug A,\n{LONG}Drug B,\n{LONG}",
    "row 13: 'Mean' looks like": after_each_block(lambda x, row: f"Mean,{x},{row[0]}1"),
    "column censored: .* <0.5 or >0.5": "x,y,censored\n1,2,FALSE\n2,0.5,TRUE\n",
    "row 7, column x: it is blank": "x,y\n1,1\n,1.2\n2,2\n,2.1\n\n,7\n",
    "column C has no heading": "x,y,\n1,100,1.0\n2,51,0.51\n3,24,0.24\n",
    "C has no heading": "x,y,\n" + "".join(f"{x},{y},{y - 0.45:.2f}\n" for x, y in PAIRS),
    "has no heading": "x,y,\n" + "".join(f"{x},{y},{y * 1.08!r}\n" for x, y in PAIRS),
    "row 14: up to row 25, it repeats the readings that begin at 2": f"x,y\n{LONG}{LONG}",
    "row 6: up to row 9, it repeats": wide("x,y,y,y") + wide("")[1:],
    "row 4: '0:10:00' .* midnight": "x,y\n23:30:00,1\n23:50:00,2\n0:10:00,3\n0:30:00,5\n",
    "If the first holds row names": "x\ty\n1\t1.1\t0.9\n2\t2.2\t1.9\n3\t2.9\t3.1\n",
    "row 3: it has 2 cells under 3 headings": "x z y\n1 5 1.1\n2 2.2\n3 6 2.9\n",
    "row 4, column x: it is blank": "x,y\n1,1.1\n2,2.2\n,2.9\n4,4.1\n",
    "row 3, y_2: 'oops' is not a number": "x,y_1,y_2\n1,1.1,0.9\n2,2.2,oops\n",
    "column C, y: 'oops' is not a number": "x,1,2,3\ny,1.1,oops,3\n",
    "'TRUE' is not a number": "x,y\n1,1.1\n2,TRUE\n3,2.9\n",
    "row 3, column x: '5:30' .* h:mm:ss": "x,y\n0,1\n5:30,2\n",
    "column MDV: '7' is unclear": "x,y,MDV\n1,1,0\n2,2,7\n",
    "row 6: another table begins": "x,y\n1,1\n2,2\n\nCompound B\nx,y\n1,3\n",
    "row 2: 'Mean' looks like a summary": "w,x,y\nMean,2,5\nA1,1,8\nA2,3,2\n",
    "each whole row in one cell": "x,y,note;\n1,,;55\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_doubt_stops_the_command(fit, cause):
    with pytest.raises(ValueError, match=cause):
        fit(REFUSED[cause])


def test_a_last_reading_is_not_taken_for_a_summary(fit):
    names = "x,y,who\n1,1.25,Ann\n3,3.75,Bob\n0,0.5,Cy\n4,4.5,Di\n2,2.5,Eve\n"
    assert fit(names).fit.rows_used == fit(names.replace("Eve", "")).fit.rows_used == 5


@pytest.mark.parametrize("mean", [3, 40])
def test_coarse_readings_of_a_last_day_are_not_taken_for_summaries(mean):
    noise, layout = np.random.default_rng(0), Layout(["x"], {}, "y")
    columns = {"day": ["Mon", "Tue", "Wed"] * 6, "x": np.repeat(range(6), 3)}
    for _ in range(100):
        counts = mean + noise.integers(-2, 3, 18)
        assert len(Table(columns | {"y": counts}, layout.request("x", "y", settings=["x"]))) == 18


@pytest.mark.parametrize(("sd", "places"), [(0.4, 0), (0.1, 1), (0.003, 3), (3, 2)])
def test_true_replicates_are_not_taken_for_copies(sd, places):
    noise, request = np.random.default_rng(0), Layout(["x"], {}, "y").request("x", "y")
    x = np.tile(range(1, 9), 2)
    for _ in range(100):
        first, second = (10 * x + noise.normal(0, sd, (2, 16))).round(places)
        assert len(Table({"x": x, "y": first, "Unnamed: 2": second}, request)) == 32


def test_equal_runs_are_fitted_once_they_are_numbered(fit):
    rows = "".join(f"{run},{x},{y}\n" for run, (x, y) in enumerate(PAIRS * 2))
    assert pairs(fit(f"run,x,y\n{rows}")) == sorted(PAIRS * 2)


def test_elapsed_times_may_start_again_for_each_subject(fit):
    hours = [0, 4, 23, 0, 1, 4, 23]
    rows = "".join(f"{hour}:00:00,{row}\n" for row, hour in enumerate(hours))
    assert fit(f"x (h),y\n{rows}").fit.x[:, 0].tolist() == hours


def test_a_label_of_another_case_or_a_genotype_is_not_taken_for_the_one_named(fit):
    content = "g,x,y\nAa,1,1\nAa,2,2\nAaBbCc,3,6\nAaBbCc,1,7\nAABBCC,2,9\n"
    with pytest.raises(ValueError, match="No row"):
        fit(content, where={"g": "AA"})
    assert fit(content, "y ~ g").as_json()["parameters"]["g[T.AABBCC]"] == pytest.approx(7.5)


def test_pandas_names_for_blank_headings_are_replicates(fit):
    assert pairs(fit(pd.read_csv(io.StringIO(wide("x,y,,"))))) == PAIRS


@pytest.mark.parametrize(("heading", "minute"), [("x", 1), ("x (h)", 1 / 60), ("x [s]", 60)])
def test_elapsed_times_are_read_in_a_stated_unit(fit, tmp_path, heading, minute):
    book = openpyxl.Workbook()
    times = [datetime.time(0, 0, 30), datetime.timedelta(hours=26), "1.00:05:00", "0:10:00"]
    for row in [[heading, "y"], *zip(times, [1, 5, 4, 2], strict=True)]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    fitted = fit(tmp_path / "t.xlsx")
    assert fitted.fit.x[:, 0].tolist() == pytest.approx(minute * np.array([0.5, 1560, 1445, 10]))
    assert "x is written as h:mm:ss, and is read in" in str(fitted)


def test_true_and_false_are_one_and_zero(fit):
    assert fit("x,y\n1,False\n2,TRUE\n3,true\n").fit.y.tolist() == [0, 1, 1]


@pytest.mark.parametrize("labels", [["AA", "Aa", "aa"], ["1.1", "1.10", "1.2"], ["007", "7", "12"]])
def test_labels_are_text(fit, labels):
    rows = [f"{g},{x},{10 * k + x}\n" for k, g in enumerate(labels) for x in (-1, 0, 1)]
    content = "g,x,y\n" + "".join(rows)
    expected = {"Intercept": 0, f"g[T.{labels[1]}]": 10, f"g[T.{labels[2]}]": 20}
    assert fit(content, "y ~ g").as_json()["parameters"] == pytest.approx(expected, abs=1e-9)
    assert fit(content, where={"g": labels[1]}).fit.y.tolist() == [9, 10, 11]


@pytest.mark.parametrize(
    "slip", ["ASPIRIN", "Aspirin.", "\N{FULLWIDTH LATIN CAPITAL LETTER A}spirin"]
)
def test_a_label_mistyped_once_is_no_new_label(fit, slip):
    content = f"g,x,y\n{slip},1,1\nAspirin,2,2\nAspirin,3,6\nsalt,1,7\nsalt,2,9\n"
    assert list(fit(content, "y ~ g").as_json()["parameters"].values()) == pytest.approx([3, 5])
    assert fit(content, where={"g": "Aspirin"}).fit.y.tolist() == [1, 2, 6]


def test_a_reading_that_equals_the_mean_above_it_stays(fit):
    rows = "g,y,note\nA,1.11,\nA,3.33,\nB,1.22,\nB,3.22,\nA,2.22,\nB,2.22,cloudy\nC,2.22,\n"
    assert fit(rows, "y ~ g").fit.rows_used == 7


def test_a_label_above_its_block_chooses_the_whole_block(fit):
    content = "drug,x,y\nA,1,1\n,2,2\n,3,4\nB,1,7\n,2,8\n,3,10\n"
    assert fit(content, where={"drug": "B"}).fit.y.tolist() == [7, 8, 10]


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("<0.5", Limit(-1, 0.5)),
        ("≥ 1e3 ng/mL", Limit(1, 1000)),
        ("< 0,25", Limit(-1, 0.25)),
        ("<1,250", Limit(-1, None)),
        ("<LOD", Limit(-1, None)),
        ("BLQ", Limit(-1, None)),
        ("OVRFLW", Limit(1, None)),
        ("ULOQ", Limit(1, None)),
        ("TNTC", Limit(1, None)),
        ("overnight", None),
    ],
)
def test_censored_words_give_their_side_and_limit(text, limit):
    assert limit_of(text) == limit


def test_censoring_flags_take_their_limit_from_the_table():
    layout = Layout(["x"], {}, "y")
    columns = {"x": [1, 2, 3, 4], "y": [5, 0, 0.2, 90], "BLQ": [0, 1, 0, 0], "CENS": [0, 0, 1, -1]}
    table = Table(columns | {"LLOQ": [0.1] * 4}, layout.request("x", "y", settings=["x"]))
    found = read_responses(layout, table, np.arange(4))
    limits = [Limit(-1, 0.1), Limit(-1, 0.2), Limit(1, 90)]
    assert found.values.tolist() == [5]
    assert [each.limit for each in found.others.values()] == limits
    assert [limit_of(each.reported) for each in found.others.values()] == limits


@pytest.mark.parametrize(("height", "width"), [(8, 12), (16, 24)])
def test_a_plates_blocks_are_joined_by_well(fit, height, width):
    def block(corner, cells):
        lines = [[corner, *range(1, width + 1)]]
        lines += [[chr(65 + i), *row] for i, row in enumerate(cells.tolist())]
        return "".join("\t".join(map(str, line)) + "\n" for line in lines)

    x = np.arange(height * width).reshape(height, width)
    reader = "Read 1\n" + block("<>", 2 * x + 1000).replace("\t1026\t", "\tOVER\t")
    fitted = fit(f"{reader}\n{block('x', x)}")
    assert pairs(fitted) == [(n, 2 * n + 1000) for n in x.flatten() if n != 13]
    assert fitted.fit.x[fitted.fit.censored > 0].tolist() == [[13]]
    with pytest.raises(ValueError, match=r"no column named 'x'.*block of the plate's shape"):
        fit(reader)


@pytest.mark.parametrize("form", ["inner wells", "side by side", "far apart", "no letters"])
def test_blocks_are_found_however_a_reader_lays_them_out(fit, form):
    rows, numbers = (
        ("BCDEFG", range(2, 12)) if form == "inner wells" else ("ABCDEFGH", range(1, 13))
    )
    x, y = (
        [",".join(map(str, [corner, *numbers]))]
        + [",".join([row, *(str(slope * n + ord(row)) for n in numbers)]) for row in rows]
        for corner, slope in (("x", 1), ("y", 3))
    )
    y = [y[0], *(line[1:] for line in y[1:])] if form == "no letters" else y
    lines = [*x, *[""] * (300 if form == "far apart" else 1), *y]
    lines = map(",,".join, zip(x, y, strict=True)) if form == "side by side" else lines
    expected = sorted((n + ord(row), 3 * n + ord(row)) for row in rows for n in numbers)
    assert pairs(fit("\n".join(lines))) == expected


@pytest.mark.parametrize("suffix", ["xls", "ods"])
def test_other_workbooks_are_read_and_their_percentages_are_not(fit, suffix):
    path = Path(__file__).with_name(f"replicates.{suffix}")
    assert pairs(fit(path)) == PAIRS
    with pytest.raises(ValueError, match="'85%' is not a number"):
        fit(path, "share ~ x")


def test_a_strike_in_ods_is_not_overlooked(fit, tmp_path):
    style = (
        b'<office:automatic-styles xmlns:style="urn:oasis:names:tc:opendocument:xmlns:style:1.0">'
        b'<style:style style:name="ce1" style:family="table-cell">'
        b'<style:text-properties style:text-line-through-style="solid"/>'
        b"</style:style></office:automatic-styles>"
    )
    with (
        zipfile.ZipFile(Path(__file__).with_name("replicates.ods")) as plain,
        zipfile.ZipFile(tmp_path / "t.ods", "w") as struck,
    ):
        for part in plain.namelist():
            struck.writestr(part, plain.read(part).replace(b"<office:automatic-styles/>", style))
    with pytest.raises(ValueError, match=r"struck-through .* Save it as xlsx"):
        fit(tmp_path / "t.ods")


@pytest.mark.parametrize(
    ("cell", "form", "cause"),
    [("=A2*2", "0", "formula has a value"), (0.85, r"0\ %", "85%"), (0.85, "0.0%_)", "85%")],
)
def test_an_uncalculated_formula_or_a_percentage_is_no_plain_number(
    fit, tmp_path, cell, form, cause
):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["x", 1, 2, 3])
        sheet.write_column(0, 1, ["y", 4, 5], book.add_format({"num_format": '0" %"'}))
        sheet.write(3, 1, cell, book.add_format({"num_format": form}))
    with pytest.raises(ValueError, match=f"(?s)1 problem.*row 4, column y.*{cause}"):
        fit(tmp_path / "t.xlsx")


@pytest.mark.parametrize("first_struck", [0, 1], ids=["the row", "the result"])
def test_a_number_that_is_struck_through_is_left_out(fit, tmp_path, first_struck):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([("x", "y"), *PAIRS, (4, 99.125)]):
            sheet.write_row(number, 0, row)
        strike = book.add_format({"font_strikeout": True})
        sheet.write_row(number, first_struck, row[first_struck:], strike)
    assert pairs(fit(tmp_path / "t.xlsx")) == PAIRS


@pytest.mark.parametrize(
    "last",
    ["A9,3,4.5", "A9,3,oops", "A9,3,nan", "A9,3,inf", "A9,3,4,5", "\nA9,3,90", "Mean,3.5,4.31"],
)
def test_a_long_file_read_in_bulk_gives_what_it_gives_cell_by_cell(fit, monkeypatch, last):
    content = "well,x,y\n" + 30 * "".join(f"A1,{x},{y}\n" for x, y in PAIRS) + last

    def outcome():
        try:
            return json.dumps(fit(content).as_json())
        except ValueError as error:
            return str(error)

    slow = outcome()
    monkeypatch.setattr(formats.Grid, "is_long", True)
    assert outcome() == slow
