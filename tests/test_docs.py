import re
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from docs import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```(?:\s*```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    for example, shown in EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        assert not shown or agrees(printed, shown), printed
    plt.close("all")


def agrees(printed, shown):
    """The same words, and numbers as close as another processor's rounding may leave them."""
    ours, theirs = (NUMBER.split(re.sub(r"\s+", " ", text.strip())) for text in (printed, shown))
    return ours[::2] == theirs[::2] and all(
        float(real) == pytest.approx(float(typed), rel=0.05, abs=1.5 * last_digit(typed))
        for real, typed in zip(ours[1::2], theirs[1::2], strict=True)
    )


def last_digit(number):
    return 10.0 ** Decimal(number).as_tuple().exponent


@pytest.mark.parametrize("printed", ["K is 1.40", "V is 1.23", "K is 1.23 or 2"])
def test_other_output_does_not_agree(printed):
    assert agrees("K is  1.24\n", "K is 1.23")
    assert not agrees(printed, "K is 1.23")


def links():
    """Each local link's page, the file that it points to, and its anchor or ""."""
    for page in PAGES:
        for path, anchor in LINK.findall(page.read_text()):
            yield page, (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings. A comment in a code block is no heading."""
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_a_target():
    dead = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links()
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert dead == []


def test_every_page_is_linked_from_another():
    linked = {target for page, target, _ in links() if target != page.resolve()}
    assert {page.resolve() for page in PAGES[1:]} <= linked


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"
