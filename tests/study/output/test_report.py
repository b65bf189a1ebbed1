"""The report is one page that holds the whole story, and in which users' text stays text."""

import base64
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch

from tests.study.bench import measured
from torchal.study import Study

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
    assert all(line in text for line in status.verdict)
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
    assert [link[:5] for link in links] == ["data:", "data:"]
    drawing = ElementTree.fromstring(base64.b64decode(links[1].partition(",")[2]))
    assert RESPONSE in drawing.itertext()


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
    assert "<title>drug: study report,1,true,0</title>" in shown.stdout
