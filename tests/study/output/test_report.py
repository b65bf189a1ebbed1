"""The report is one page that holds the whole story, and in which users' text stays text."""

import base64
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from tests.study.bench import measured
from torchal.study import Study
from torchal.study.output.fit import interval_texts
from torchal.study.output.slices import Subject, slices_of

MARKUP = '<script>document.title="ran"</script><img src=x>'
RESPONSE = "<b>$\\bad{$ & 濃度"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    study = Study.create(tmp_path_factory.mktemp("report") / "drug", model={"response": RESPONSE})
    for seed in range(2):
        results = measured(study.suggest(16).runs, seed) | {"note": [MARKUP] + [""] * 15}
        results[RESPONSE] = results.pop("response")
        study.tell(results)
    study.tell({"id": [results["id"][4]], RESPONSE: [results[RESPONSE][4] + 60]}, correct=True)
    study.report()
    return study


def test_the_page_has_the_fit_the_outlier_each_round_and_its_origins(reported):
    html = (reported.folder / "report.html").read_text(encoding="utf-8")
    text, status = Page(html).text, reported.status()
    assert all(line in text for line in (status.verdict[0], *status.needs))
    _, _, low, high = status.fit.intervals()["IC50"]
    shown = re.search(r"<td>IC50</td><td><strong>0\.\d\d</strong></td><td>(\S+) to ([\d.]+)<", html)
    assert list(map(float, shown.groups())) == pytest.approx([float(low), float(high)], abs=0.006)
    assert "0.01221<" in html
    assert "0.01220703125" not in html
    assert re.findall(r'class="flagged"><td class="id">([\w-]+)', html) == status.outliers
    assert status.outliers == [reported.runs[20].id]
    assert str(status).count(reported.runs[20].id) == 1
    assert f"had {reported.runs[20].replaced[0].value}" in text
    assert text.count("Forecast") == len(re.findall(r"IC50 = .*<br>", html)) == 2
    assert f"torch {torch.__version__}" in text
    assert "Seed 0" in text
    assert all(f"{residual:.2f}" in text for residual in status.fit.residuals.tolist())


def test_the_page_loads_nothing_and_shows_markup_as_text(reported):
    page = Page((reported.folder / "report.html").read_text(encoding="utf-8"))
    assert MARKUP in page.text
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    links = [found[key] for _, found in page.tags for key in ("src", "href") if key in found]
    assert [link[:5] for link in links] == ["data:"] * 3
    drawing = ElementTree.fromstring(base64.b64decode(links[1].partition(",")[2]))
    assert RESPONSE in drawing.itertext()


def words_drawn(study):
    html = study.report().read_text(encoding="utf-8")
    drawing = base64.b64decode(re.search(r'base64,([^"]+)', html)[1])
    return set(ElementTree.fromstring(drawing).itertext())


def test_the_picture_marks_the_rounds_and_the_outlier(reported):
    assert {"round 1", "round 2", "possible outlier"} <= words_drawn(reported)


def test_the_picture_marks_readings_beyond_a_limit(study):
    results = measured(study.runs)
    study.tell(results | {"response": [y if y > 10 else "<10" for y in results["response"]]})
    assert {"below a limit", "above a limit"} & words_drawn(study) == {"below a limit"}


def test_each_level_of_a_second_input_has_a_curve_through_its_own_results(tmp_path):
    x, kinds = [0, 1, 2, 3, 4] * 2, ["low"] * 5 + ["high"] * 5
    y = [0.1, 0.9, 2.1, 2.9, 4.0, 10, 12.1, 13.9, 16.1, 18]
    study = Study.create(
        tmp_path / "lines",
        model={"surface": "y ~ kind*x"},
        settings={"kind": ["low", "high"], "x": "0 to 4"},
        data={"x": x, "kind": kinds, "y": y},
    )
    assert {"kind", "low", "high", "x", "import 1"} <= words_drawn(study)
    (piece,) = slices_of(Subject("", study.fit(), ["kind", "x"]))
    assert (piece.points().observed.tolist(), piece.moves_points) == (y, False)
    for name, line in (("low", y[:5]), ("high", y[5:])):
        mean, *_ = piece.band(np.arange(5.0), piece.curves.index(name), 0.95)
        assert mean == pytest.approx(np.polyval(np.polyfit(range(5), line, 1), range(5)))


def test_results_of_three_inputs_keep_their_distance_from_the_curve_that_is_drawn(tmp_path):
    a, b, c = np.random.default_rng(0).uniform(0, 1, (3, 20)).round(2)
    y = a + 5 * b - 3 * c + np.sin(range(20)) / 10
    settings, data = dict.fromkeys("abc", "0 to 1"), {"a": a, "b": b, "c": c, "y": y}
    model = {"surface": "y ~ a + b + c"}
    fit = Study.create(tmp_path / "cube", model=model, settings=settings, data=data).fit()
    pieces = list(slices_of(Subject("", fit, ["a", "b", "c"])))
    assert [piece.name for piece in pieces] == ["a", "b", "c"]
    for piece in pieces:
        points = piece.points()
        gaps = points.observed - piece.band(points.across, points.curve, 0.95)[0]
        assert gaps == pytest.approx(y - fit.predict(fit.x).numpy())


@pytest.mark.parametrize(
    ("numbers", "texts"),
    [
        ((0.435079, 0.395621, 0.478474), ("0.435", "0.396 to 0.478")),
        ((98.0767, 95.6524, 100.501), ("98.1", "95.7 to 100.5")),
        ((37.087, 25.2996, 623.91), ("37", "25 to 624")),
        ((123456.0, 120000.4, 127000.1), ("123500", "120000 to 127000")),
        ((4.21e-9, 3.6e-9, 4.93e-9), ("4.21e-09", "3.60e-09 to 4.93e-09")),
        ((-0.001, -2.35, 2.35), ("0.0", "-2.4 to 2.4")),
        ((80.0, 25.3, np.inf), ("80", "above 25")),
    ],
)
def test_digits_follow_the_width_of_the_interval(numbers, texts):
    assert interval_texts(*numbers) == texts


def test_a_report_needs_no_results_and_replaces_only_a_report(study):
    assert study.report() == study.report()
    assert "too few results" in study.report().read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="never overwritten"):
        study.report(study.folder / "record.json")


def test_a_browser_draws_the_picture_and_runs_nothing(reported, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    frame = tmp_path / "frame.html"
    frame.write_text(
        f'<iframe src="{(reported.folder / "report.html").as_uri()}" onload="const page = '
        "this.contentDocument; document.title = [page.title, page.images.length, "
        'page.images[0].naturalWidth > 0, page.scripts.length]"></iframe>'
    )
    switches = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    switches += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    switches += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    options = [*(f"--{name}" for name in switches.split()), f"--user-data-dir={tmp_path / 'user'}"]
    shown = subprocess.run(
        [browser, *options, frame.as_uri()], capture_output=True, text=True, check=True, timeout=120
    )
    assert "<title>drug: study report,2,true,0</title>" in shown.stdout
