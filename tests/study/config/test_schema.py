"""study.toml says what it means, names its faults, and runs nothing."""

import re
import sys
import tomllib

import pytest
import torch

from tests.study.bench import contents, measured
from torchal.study import Study
from torchal.study.config.sections import GoalSection, LikelihoodSection, ModelSection, RoundSection
from torchal.study.config.syntax import Span, read_factor
from torchal.study.setup.own_code import trusted

MODULE = """
from pathlib import Path
from torch import nn

Path(__file__).with_name("ran").touch()

def build():
    return nn.Linear(1, 1)
"""


def edit(study, old, new):
    path = study.folder / "study.toml"
    text, count = re.subn(f"(?m)^{re.escape(old)}.*", lambda _: new, path.read_text("utf-8"))
    assert count == 1
    path.write_text(text, "utf-8")


@pytest.mark.parametrize(
    ("phrase", "factor"),
    [
        ("0 to 10", Span(0, 10)),
        ("0.1 to 0.4 in steps of 0.1", [0.1, 0.2, 0.3, 0.4]),
        ("350 to 310 in steps of 15", [320, 335, 350]),
        ([0, "8 to 1 in 2-fold steps"], [0, 1, 2, 4, 8]),
        ("0, 1e-3 to 0.1 in 10-fold steps", [0, 0.001, 0.01, 0.1]),
        ("100 to 11.2 in 3-fold steps", [11.1111111111, 33.3333333333, 100]),
        ("B, A, 2", ["B", "A", "2"]),
        (37, [37]),
        ("-1,0,2.5", [-1, 0, 2.5]),
    ],
)
def test_settings_are_short_phrases(phrase, factor):
    assert read_factor(phrase) == factor


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format", "format = 3", "format 3.*upgrade"),
        ("curve", "curve = ic50", "line 17.*double quotes"),
        ("curve", 'curve = "hill"', "no curve 'hill'; choose from ic50"),
        ("curve", 'curve = "ic50"\nformula = "y ~ a*dose"', "exactly one of"),
        ("curve", 'formula = "y ~ E0 + Einf + IC50 + slope*dose*k"', "uses 'k'; give it a guess"),
        ("curve", f'formula = "y ~ {"a+" * 6000}1"', "limit is 10,000"),
        ("sd", "sdd = 5", "no key 'sdd'; did you mean sd"),
        ("sd", "sd = -5", r"\[likelihood\] sd: .*greater than 0 \(it is -5\)"),
        ("sd", 'family = "binomial"', "needs trials"),
        ("IC50", "EC50 = 1", "has E0, Einf, IC50, slope, not EC50"),
        ("IC50", 'IC50 = "50 to 1"', r"\[parameters\] IC50: '50 to 1'"),
        ("IC50", 'IC50 = "-1 to 50"', "IC50 is positive, but its range begins at -1"),
        ("IC50", 'IC50 = { range = "1 to 50", bounds = [0, 9] }', "beyond its bounds"),
        ("dose", 'dose = "0.1-50"', "write it like"),
        ("dose", 'dose = "100 to 1 by halves"', "write it like"),
        ("dose", 'dose = "0 to 1 in steps of 1e-12"', "limit of 10,000 levels"),
        ("dose", 'dose = "0, 1,000, 10,000"', "commas .* are unclear"),
        ("dose", 'dose = "0,5 to 10 in steps of 1"', "commas .* are unclear"),
        ("dose", 'dose = "0,1,0,5,1,0"', "commas .* are unclear"),
        ("dose", "dose = []", "which values of dose"),
        ("dose", "dose = [0, 1]", "Add settings"),
        ("dose", "status = [0, 1]", "already have a column named 'status'"),
        ("controls", "controls = [{ conc = 0 }]", r"give \['dose'\]"),
        ("controls", "controls = [{ dose = 0, runs = 16 }]", "16 controls"),
        ("controls", 'allowed = "dose > 1000"', "no setting was found that obeys"),
        ("aim", 'aim = "IC50 within 0.5-fold"', "write it like"),
        ("aim", 'aim = "LD50 within 2"', "about 'LD50'"),
        ("aim", 'aim = "prediction within 2"\npopulation = "../x.csv"', "not a file in the study"),
        ("seed", "#" * 2**20, "limit of 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_and_books_nothing(tmp_path, old, new, cause):
    study = Study.create(tmp_path / "drug")
    (tmp_path / "x.csv").write_text("dose\n1\n")
    edit(study, old, new)
    before = contents(study.folder)
    with pytest.raises(ValueError, match=cause):
        study.suggest(16)
    assert contents(study.folder) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_file_may_be_saved_by_notepad(study, encoding):
    edit(study, "# response", 'response = "viabilité"')
    path = study.folder / "study.toml"
    path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    assert len(study.tell({"id": [study.runs[0].id], "viabilité": [1]}).changed) == 1


def test_what_cannot_be_seen_in_the_file_does_not_matter(study):
    edit(study, "# response", 'response\N{NO-BREAK SPACE}= "e\N{COMBINING ACUTE ACCENT}"')
    edit(study, "name", 'name = "=My drug"')
    path = study.folder / "study.toml"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    assert study.add({"dose": [1], "é": [2]}).changed[0].id.startswith("My-drug-D1-")


def test_the_new_file_offers_every_key_and_keeps_every_value(tmp_path):
    sections = {
        "model": {"formula": 'y ~ a*`dose "µM"`', "prior_sd": 3.0},
        "likelihood": {"sd": 0.1, "sd_is_known": True, "power": 1, "floor": 2},
        "parameters": {"a": {"range": [1, 2], "bounds": [0, float("inf")]}},
        "settings": {'dose "µM"': [1, 2, 3]},
        "round": {"runs": 5, "allowed": '`dose "µM"` < 3'},
        "goal": {"aim": ["a within 1"], "confidence": 0.9},
        "compounds": {"007": {}, "β 2": {"aim": "a within 2", "parameters": {"a": 3}}},
    }
    text = (Study.create(tmp_path / "a b", **sections).folder / "study.toml").read_text("utf-8")
    assert tomllib.loads(text) == {"format": 2, "name": "a-b", "seed": 0} | sections
    kinds = ModelSection, LikelihoodSection, RoundSection, GoalSection
    for key in (key for kind in kinds for key in kind.model_fields):
        assert re.search(f"(?m)^(# )?{key} = ", text)


def test_creating_overwrites_no_study_and_bad_data_create_nothing(study, tmp_path):
    before = contents(study.folder)
    with pytest.raises(ValueError, match="already holds a study"):
        Study.create(study.folder)
    assert contents(study.folder) == before
    with pytest.raises(ValueError, match="row 2, column dose"):
        Study.create(tmp_path / "new", data={"dose": ["x"], "response": [1]})
    assert not (tmp_path / "new").exists()


def test_settings_may_be_widened_later_but_not_renamed(study):
    study.tell(measured(study.runs))
    edit(study, "dose", "dose = [0, 0.3, 1000]")
    assert {run.settings["dose"] for run in study.suggest(8).runs} == {0, 0.3, 1000}
    edit(study, "dose", "conc = [0, 0.3, 1000]")
    edit(study, "controls", "")
    with pytest.raises(ValueError, match="no longer has dose"):
        study.status()


def test_a_colleagues_module_runs_only_when_it_is_named(tmp_path):
    study = Study.create(tmp_path / "theirs", model={"surface": "y ~ x"}, settings={"x": [0, 1]})
    code = study.folder / "model.py"
    code.write_text(MODULE)
    edit(study, "surface", f"module = '{code}:build'")
    for command in (study.status, study.suggest, study.report):
        with pytest.raises(ValueError, match="module=FILE"):
            command()
    assert not (study.folder / "ran").exists()
    state = torch.get_rng_state()
    assert len(Study(study.folder, module=f"{code}:build").suggest(4).runs) == 4
    assert (study.folder / "ran").exists()
    assert torch.equal(state, torch.get_rng_state())


def test_a_modules_random_start_is_always_the_same_and_not_the_global_generators(tmp_path):
    code = tmp_path / "net.py"
    code.write_text("import torch\nSEEN = torch.get_rng_state()\nnet = torch.nn.Linear(3, 1)\n")
    state = torch.get_rng_state()
    first, second = (trusted(f"{code}:net", "net") for _ in range(2))
    assert torch.equal(first.weight, second.weight)
    assert torch.equal(state, sys.modules["torchal_model_net"].SEEN)
    assert torch.equal(state, torch.get_rng_state())


def test_a_module_from_python_is_used_and_left_as_it_was(tmp_path):
    module = torch.nn.Linear(1, 1)
    weight = module.weight.item()
    study = Study.create(
        tmp_path / "own",
        module=module,
        parameters={"weight": 7},
        settings={"x": [0, 1]},
        data={"x": [0, 1, 2], "response": [1, 3, 5]},
    )
    assert study.fit().parameters["weight"].item() == pytest.approx(2)
    assert module.weight.item() == weight


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("curve", 'formula = "y ~ E0*{}"'),
        ("curve", 'surface = "y ~ dose + {}"'),
        ("curve", 'surface = "y ~ dose + {{{}}}"'),
        ("controls", 'allowed = "{}"'),
        ("aim", 'aim = "{} within 2"'),
    ],
)
def test_no_text_in_the_file_is_run_as_code(study, monkeypatch, old, new):
    monkeypatch.chdir(study.folder)
    edit(study, old, new.format("open('ran', 'w')"))
    with pytest.raises(ValueError, match="open"):
        study.status()
    assert not (study.folder / "ran").exists()
