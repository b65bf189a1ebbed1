import json
import re
import shlex
import subprocess
import sys
import tomllib
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize

from torchal import cli, demo
from torchal.study import Study
from torchal.study.setup.model import NAMED_CURVES

CONC = np.array([0.02, 0.05, 0.1, 0.25, 0.5, 1, 2])
RATE = np.array([51.5, 86, 131, 163.5, 190, 196, 207.25])
FIT = 'fit rates.csv --formula "rate ~ Vm*conc/(K+conc)" --start Vm=200 --start K=0.1'


@pytest.fixture
def torchal(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds rates.csv, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCHAL_TRACEBACK", raising=False)
    rows = "".join(f"{x},{y},A\n" for x, y in zip(CONC, RATE, strict=True))
    Path("rates.csv").write_text(f"conc,rate,batch\n{rows}")

    def run(line, *, fails=False):
        with pytest.raises(SystemExit) as stopped:
            cli.main(shlex.split(line))
        printed = capsys.readouterr()
        assert (bool(stopped.value.code), bool(printed.err)) == (fails, fails), printed.err
        return printed.err if fails else printed.out

    return run


def add_rows(text):
    Path("rates.csv").write_text(Path("rates.csv").read_text() + text)


def run_in_a_process(line):
    """What a command printed, and the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "torchal", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    printed, imported = run_in_a_process("suggest --help")
    assert "--more" in printed
    assert "click" in imported
    assert not imported & {"torch", "numpy", "pydantic"}


def test_a_sheet_is_described_without_torch():
    code = "import sys, torchal; torchal.Sheet('a.csv'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_commands_quick_exit_keeps_its_status_and_spares_a_caller(tmp_path):
    command = [sys.executable, "-m", "torchal", "status", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr[:18]) == (1, "Error: There is no")
    code = "import sys, torchal.cli as c; sys.argv += ['-h']\ntry: c.main()\nfinally: sys.exit(7)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 7


def test_results_at_the_planned_settings_are_told_and_exported_without_torch(torchal):
    torchal(FIT.replace("fit rates.csv", "init enzyme") + " --setting conc=0.1,1,2")
    torchal("suggest enzyme -n 4")
    sheet = Path("enzyme/round-1.csv")
    sheet.write_text(sheet.read_text().replace(",,,", ",7,,"))
    printed, imported = run_in_a_process(f"tell enzyme {sheet}")
    assert "recorded 4 done" in printed
    assert not (imported | run_in_a_process("export enzyme all.csv")[1]) & {"torch", "numpy"}


def test_help_names_every_curve(torchal):
    assert sorted(cli._CURVES.split(", ")) == sorted(NAMED_CURVES)
    assert all(name in torchal("--help") for name in cli.commands.commands)


def test_code_in_the_current_folder_is_not_imported(tmp_path):
    (tmp_path / "click.py").write_text("raise SystemExit(9)")
    command = [sys.executable, "-m", "torchal", "--help"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    "line", [FIT, "fit rates.csv --curve Michaelis-Menten --input conc --response rate"]
)
def test_fit_agrees_with_scipy_and_leaves_out_what_is_not_a_number(torchal, line):
    add_rows("0.01,30*,A\n0.3,,A\n0.4,failed,A\n0.5,NA,A\n")
    theta, covariance = scipy.optimize.curve_fit(
        lambda x, top, half: top * x / (half + x), CONC, RATE, [200, 0.1], ftol=1e-14
    )
    result = json.loads(torchal(f"{line} --json"))
    names, errors = ["Vm", "K"], np.sqrt(covariance.diagonal())
    assert result["parameters"] == pytest.approx(dict(zip(names, theta, strict=True)), rel=1e-6)
    assert result["stderr"] == pytest.approx(dict(zip(names, errors, strict=True)), rel=1e-5)
    assert (result["converged"], result["rows_used"]) == (True, 7)
    assert result["rows_left_out"] == {"excluded": [9], "blank": [10, 12], "failed": [11]}
    assert f"{theta[0]:.6g}" in torchal(line)


@pytest.fixture
def lab_fit(torchal, reference_data):
    """Fits one of the lab's data sets, and returns the result beside R's answers."""
    answers = json.loads((reference_data / "lab" / "references.json").read_text())

    def run(name, options, key):
        path = shlex.quote(str(reference_data / "lab" / name))
        return json.loads(torchal(f"fit {path} {options} --json")), answers[key]

    return run


def test_fit_gives_each_compound_of_a_plate_its_ic50(lab_fit):
    options = "--curve ic50 --input dose --response viability --by compound --share E0,Einf"
    result, known = lab_fit("sim_plate_long.csv", f"{options} --plot p.svg", "plate_4_compounds")
    found = [result["parameters"][f"IC50[{n}]"] for n in "1234"]
    assert found == pytest.approx(known["IC50"], rel=1e-4)
    assert Path("p.svg").read_text().count(">dose<") == 4


def test_groups_that_share_nothing_are_each_fitted_alone(torchal):
    x, noise = np.arange(8.0), np.random.default_rng(0)
    ys = {"007": noise.normal(2 * x, 0.1), "B": noise.normal(-x, 5), "C": ["<1"] * 8}
    rows = (f"{name},{x[n]},{y[n]}\n" for n in range(8) for name, y in ys.items())
    Path("lots.csv").write_text("lot,x,y\n" + "".join(rows))
    command = 'fit lots.csv --surface "y ~ x" --by lot --power 0'
    result = json.loads(torchal(f"{command} --json"))
    for name in ("007", "B"):
        (slope, _), covariance = np.polyfit(x, ys[name], 1, cov=True)
        found = [result[key][f"x[{name}]"] for key in ("parameters", "stderr")]
        assert found == pytest.approx([slope, covariance[0, 0] ** 0.5])
    assert (result["rows_used"], result["converged"], result["message"][:2]) == (16, False, "C:")
    assert result.keys() > json.loads(torchal(f"{FIT} --json")).keys()
    assert "\nC: " in torchal(f"{command} --plot p.svg")


def test_fit_gives_the_relative_potency_of_two_herbicides(lab_fit):
    options = "--curve ic50 --input Dose --response DryMatter --by Herbicide --power 0"
    options += " --share E0 --share Einf --reference Glyphosate"
    result, _ = lab_fit("S.alba.csv", options, "groups_S.alba")
    ratio = result["ratios"]["IC50[Bentazone]/IC50[Glyphosate]"]
    assert ratio == pytest.approx([0.428, 0.348, 0.526], rel=0.03)


def test_fit_analyses_a_split_plot(lab_fit):
    options = '--surface "ys ~ (A + B + C + D)**2" --random "Block*Gbatch"'
    result, known = lab_fit("sausage.csv", options, "split_plot_sausage")
    errors = {row["_row"].strip("()"): row["Std.Error"] for row in known["fixed"]}
    assert result["stderr"] == pytest.approx(errors, rel=0.02)


def test_fit_takes_subjects_that_vary_at_random(lab_fit):
    options = "--curve one-compartment --input Time --response conc --dose Dose --power 0"
    result, known = lab_fit(
        "Theoph.csv", f"{options} --random Subject:ka,V --plot p.png", "population_Theoph"
    )
    ka = known["fixed"][1]
    assert np.log(result["parameters"]["ka"]) == pytest.approx(
        ka["Value"], abs=0.2 * ka["Std.Error"]
    )
    assert list(result["group_sd"]) == ["ka", "V"]


def test_fit_counts_censored_readings(lab_fit):
    options = "--curve ic50 --input dose --response y"
    result, known = lab_fit("sim_ic50_LOQ10.csv", options, "censored_ic50")
    assert result["parameters"]["IC50"] == pytest.approx(known["IC50"], rel=1e-4)
    assert (len(result["censored_rows"]), result["rows_left_out"]) == (known["censored"], {})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--by batch --random batch", "one kind of group"),
        ("--share K", "go with --by"),
        ("--by batch --share Km", "no parameter 'Km'"),
        ("--by batch --share K,Vm", "Every parameter is shared"),
        ("--by batch --reference C", "no group 'C'; use one of A"),
        ("--by day", "no column named 'day'"),
        ("--power lots", "power"),
        ("--lower-limit 5 --upper-limit 2", "not below"),
    ],
)
def test_groups_and_noise_that_are_named_wrongly_are_refused(torchal, options, cause):
    assert cause in torchal(f"{FIT} {options}", fails=True)


def test_fit_chooses_rows_holds_parameters_and_takes_a_known_sd(torchal):
    add_rows("1,999,B\n")
    line = 'fit rates.csv --formula "rate ~ Vm*conc/(K+conc)" --start Vm=1 --fix K=0.1 --sd 20'
    result = json.loads(torchal(f"{line} --where batch=a --json"))
    shape = CONC / (0.1 + CONC)
    assert result["parameters"] == pytest.approx({"Vm": shape @ RATE / (shape @ shape)})
    assert result["stderr"] == pytest.approx({"Vm": 20 / np.linalg.norm(shape)})


def test_fit_lists_the_rows_that_it_could_not_choose_by(torchal):
    add_rows("4,210,\n1,999,B\n")  # as below a merged cell
    assert "Left out as blank under batch: row 9." in torchal(f"{FIT} --where batch=A")
    assert "Left out" not in torchal(f"{FIT} --where batch=A --where conc=1")


@pytest.mark.parametrize("dose", ["250", "mg"])
def test_a_one_compartment_curve_takes_its_dose(torchal, dose):
    times = np.array([0.5, 1, 2, 4, 8, 12, 24])
    conc = 250 / 30 * 1.5 / 1.4 * (np.exp(-0.1 * times) - np.exp(-1.5 * times))
    rows = "".join(f"{t},250,{y:.4f}\n" for t, y in zip(times, conc, strict=True))
    Path("pk.csv").write_text(f"t,mg,conc\n{rows}")
    model = f"--curve one-compartment --response conc --dose {dose}"
    fitted = json.loads(torchal(f"fit pk.csv {model} --input t --json"))
    settings = '--setting "t=0 to 24"' + " --setting mg=250" * (dose == "mg")
    torchal(f"init pk {model} {settings} --data pk.csv")
    for fit in (fitted, json.loads(torchal("status pk --json"))["fit"]):
        assert fit["parameters"] == pytest.approx({"ka": 1.5, "ke": 0.1, "V": 30}, rel=1e-3)


def test_fit_takes_counts_with_their_trials_and_text_as_categories(torchal):
    Path("deaths.csv").write_text("strain,n,dead\nwild,10,2\nmutant,20,15\nwild,30,8\n")
    result = json.loads(torchal('fit deaths.csv --surface "dead ~ strain" --trials n --json'))
    assert list(result["parameters"].values()) == pytest.approx([-np.log(3), np.log(9)])
    assert "gives the logit" in torchal('fit deaths.csv --surface "dead ~ strain" --trials n')


def test_fit_names_an_outlier_by_the_sheets_row(torchal):
    second_series = Path("rates.csv").read_text().partition("\n")[2].lower()
    add_rows(second_series + "0.25,100,A\n")
    assert "row 16" in torchal(FIT)
    assert json.loads(torchal(f"{FIT} --json"))["outlier_rows"] == [16]


def test_an_undetermined_parameter_is_null_in_valid_json(torchal):
    printed = torchal('fit rates.csv --formula "rate ~ a*b*conc" --start a=1 --start b=1 --json')
    result = json.loads(printed, parse_constant=pytest.fail)
    assert (result["stderr"], result["identified"]) == ({"a": None, "b": None}, False)


def test_fit_draws_on_request(torchal):
    torchal(f"{FIT} --plot fit.png")
    assert Path("fit.png").read_bytes().startswith(b"\x89PNG")


def test_fit_runs_a_module_that_is_named(torchal):
    Path("own.py").write_text("import torch\nline = torch.nn.Linear(1, 1)\n")
    printed = torchal("fit rates.csv --module own.py:line --input conc --response rate --json")
    parameters = json.loads(printed)["parameters"]
    found = [parameters["weight"][0][0], parameters["bias"][0]]
    assert found == pytest.approx(np.polyfit(CONC, RATE, 1))


def test_init_leaves_the_settings_to_be_filled_in_and_imports_data(torchal):
    line = FIT.replace("fit rates.csv", "init enzyme") + " --positive K --data rates.csv"
    assert "imported 7 rows" in torchal(line)
    assert "nothing new" in torchal("import enzyme rates.csv")
    assert "which values of conc" in torchal("suggest enzyme", fails=True)
    path = Path("enzyme/study.toml")
    written = tomllib.loads(path.read_text())["parameters"]
    assert written == {"Vm": 200, "K": {"guess": 0.1, "positive": True}}
    path.write_text(path.read_text().replace("conc = []", 'conc = "0 to 2"'))
    assert "planned from the fit to 7 results" in torchal("suggest enzyme -n 4")
    assert "Nothing new was booked" in torchal("suggest enzyme -n 4")
    assert json.loads(torchal("status enzyme --json"))["runs"] == {"done": 7, "pending": 4}
    torchal("export enzyme all.csv")
    assert len(Path("all.csv").read_text().splitlines()) == 12


def test_init_writes_a_controls_numbers_as_numbers_though_a_label_may_be_one(torchal):
    settings = "--setting x=0,1 --setting lot=A,2"
    torchal(f'init lots --surface "y ~ x + lot" {settings} --control x=0.5,lot=2,runs=3')
    assert "controls = [{ x = 0.5, lot = 2, runs = 3 }]" in Path("lots/study.toml").read_text()
    torchal("suggest lots -n 8")
    assert Path("lots/round-1.csv").read_text().count(",0.5,2,,,") == 3


def test_demo_draws_its_picture(torchal, monkeypatch):
    brief = [problem._replace(budgets=(12,), runs=2) for problem in demo._problems()]
    monkeypatch.setattr(demo, "_problems", lambda: brief)
    assert "passive" in torchal("demo --plot here.png")
    assert Path("here.png").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit nothing.csv --curve emax", "does not exist"),
        ("fit rates.csv", "--formula, --curve"),
        ("fit rates.csv --curve emax", "--input and --response"),
        (FIT.removesuffix(" --start K=0.1"), "no column named 'K'"),
        (FIT.replace("K=0.1", "K=0,1"), "'0,1' is not valid"),
        (FIT.replace("K=0.1", "K"), "NAME=VALUE"),
        (FIT.replace("(K+conc)", "(K+conc"), "cannot be read"),
        (FIT.replace("Vm*conc", "Vm*log(0.04-conc)"), "row 3, column conc"),
        (FIT.replace("rate ~", "batch ~"), "row 8, column batch"),
        (f"{FIT} --likelihood poisson", "row 2, column rate"),
        (f"{FIT} --where batch=Z", "No row"),
        (f"{FIT} --plot rates.csv", ".png"),
        (f"{FIT} --plot nowhere/fit.png", "not written"),
        ("fit rates.csv --module none.py:build --input conc", "none.py:build failed"),
        ("status nowhere", "torchal init"),
        ("suggest . -n 0", "-n"),
        ("init rates.csv/below", "Not a directory"),
        ('init new --goal "precise"', "IC50 within 1.15-fold"),
        ("fit rates.csv --curve ic50 --input conc --response rate --trials 300", "the logit"),
        ("init new --likelihood poisson", "formula for the log rate"),
        ("fit rates.csv --curve emax --input conc --response conc", "predicts conc from conc"),
        (FIT.replace("rate ~", ""), 'goes before "~"'),
        ('fit rates.csv --formula "rate ~ a*dose"', "no column named 'a' or 'dose'"),
        (FIT.replace("rate ~", "log(rate - 60) ~"), "row 2, column rate: it is 51.5, but log"),
        (FIT.replace("rate ~", "rate/conc ~"), "must use one column"),
        (FIT.replace("K=0.1", "k=0.1"), "There is a starting value for ['k']"),
        (FIT.replace("--start", "--fix"), "Every parameter is fixed"),
        (
            f"{FIT.replace('fit rates.csv', 'init new')} --likelihood poisson --setting conc=1,2",
            "inside log(...)",
        ),
        (
            'init new --formula "y ~ x/(x+K)" --guess K=1 --setting x=1,2 --likelihood bernoulli',
            "Write the logit",
        ),
        (
            'init new --formula "n ~ N0*exp(-log(2)*t/half)" --guess N0=200 --guess half=2 '
            "--setting t=0,1,2 --likelihood poisson",
            "inside log(...)",
        ),
        (
            'init new --formula "n ~ N0*exp(-k*t)" --guess N0=15 --guess k=0.4 '
            "--setting t=0,1,2 --likelihood poisson",
            "inside log(...)",
        ),
        (
            'init new --formula "y ~ 100/(1 + K/x)" --guess K=1 --setting x=1,2 --trials 20',
            "between 0 and 100",
        ),
        (f"{FIT} --encoding klingon", "no encoding 'klingon'"),
        (f"{FIT} --dose 5", "--dose goes with --curve one-compartment"),
        ("fit rates.csv --curve ic50 --dose conc", "ic50 curve takes no dose"),
        ("inti new", "No such command"),
    ],
)
def test_a_mistake_gets_a_short_message_and_changes_nothing(torchal, line, cause):
    before = Path("rates.csv").read_text()
    message = torchal(line, fails=True)
    assert cause in message
    assert "TRACEBACK" not in message.upper()
    assert len(message.splitlines()) <= 8
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("rates.csv", before)]


@pytest.mark.parametrize(
    ("options", "heading"),
    [
        ('"y ~ log(a*exp(-x/b))" --guess a=1e9 --likelihood poisson', "x,y,"),
        ('"y ~ a*log(x/b)" --guess a=9 --trials 20', "x,trials,y,"),
        ('"y ~ (x/b)^a" --guess a=2 --trials 20', "x,trials,y,"),
    ],
)
def test_a_large_log_rate_or_logit_is_taken_as_one(torchal, options, heading):
    torchal(f"init new --formula {options} --guess b=2 --setting x=1,2,4,8")
    torchal("suggest new -n 4")
    assert heading in Path("new/round-1.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--curve ic50 --setting dose=1,10", "Add settings"),
        ("--curve ic50 --setting dose=-9,-8,-7,-6,-5", "no value at dose -9"),
        ("--control dose=-1", "dose holds -1, but"),
        ('--goal "Einf within 10%"', "within a number"),
    ],
)
def test_a_round_that_cannot_be_planned_is_explained_without_python(torchal, options, cause):
    torchal(f"init new {options}")
    message = torchal("suggest new", fails=True)
    assert cause in message
    assert not re.search(r"prior_sd|Optimal|module|space", message)


def test_a_fits_advice_can_be_followed_from_the_terminal(torchal):
    Path("y.csv").write_text("x,y\n0,0\n1,0\n2,1\n3,1\n")
    printed = torchal(line := 'fit y.csv --surface "y ~ x" --likelihood bernoulli')
    assert "set prior_sd" in " ".join(printed.split())
    assert "set prior_sd" not in " ".join(torchal(f"{line} --prior-sd 5").split())


def test_counts_that_scatter_too_much_get_errors_that_allow_for_it(torchal):
    counts = np.array([[10, 90, 25, 80, 40, 55], [150, 20, 95, 60, 210, 35]])
    rows = "".join(f"{x},{y}\n" for x, own in enumerate(counts) for y in own)
    Path("y.csv").write_text("x,y\n" + rows)
    found = json.loads(torchal('fit y.csv --formula "y ~ a + b*x" --likelihood poisson --json'))
    jackknifed = counts[0].std() * 6**0.5 / 5 / counts[0].mean()  # HC3, for the log of a mean
    assert found["stderr"]["a"] == pytest.approx(jackknifed, rel=1e-5)


def test_the_examples_ic50s_are_not_kept_beside_other_doses(torchal):
    torchal('init new --setting "dose=0, 1e6 to 1000 in 2-fold steps"')
    assert "IC50" not in tomllib.loads(Path("new/study.toml").read_text())["parameters"]


def test_thousands_are_not_shown_with_an_exponent(torchal):
    torchal('init new --guess "IC50=10 to 1000" --sd 5000 --goal "E0 within 1%"')
    printed = torchal("suggest new")
    assert "IC50 10 to 1000" in printed
    assert re.search(r"E0 within \d{4,}%", printed)


def test_a_formula_needs_no_starting_values(torchal):
    bare = FIT.partition(" --start")[0]
    expected = json.loads(torchal(f"{FIT} --json"))["parameters"]
    assert json.loads(torchal(f"{bare} --json"))["parameters"] == pytest.approx(expected, rel=1e-5)
    torchal(bare.replace("fit rates.csv", "init s") + ' --setting "conc=0 to 2" --data rates.csv')
    found = json.loads(torchal("status s --json"))["fit"]["parameters"]
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_left_side_may_transform_the_response(torchal):
    model = '--surface "log(rate) ~ log(conc)"'
    torchal(f'init s {model} --setting "conc=0.01 to 2" --data rates.csv')
    fits = [torchal(f"fit rates.csv {model} --json"), torchal("status s --json")]
    for fit in (json.loads(fits[0]), json.loads(fits[1])["fit"]):
        expected = np.polyfit(np.log(CONC), np.log(RATE), 1)[::-1]
        assert list(fit["parameters"].values()) == pytest.approx(expected)


def test_a_mixture_of_three_is_planned_at_its_corners_and_edges(torchal):
    torchal('init s --surface "y ~ 0 + (a + b + c)**2" --mixture "a + b + c = 100"')
    torchal("suggest s -n 12")
    runs = np.loadtxt("s/round-1.csv", delimiter=",", skiprows=1, usecols=(2, 3, 4))
    assert (runs.sum(1) == 100).all()
    lattice = {*permutations([100, 0, 0]), *permutations([50, 50, 0])}
    assert set(map(tuple, runs)) >= lattice


def test_a_mixture_keeps_its_limits_beside_other_settings(torchal):
    limits = '--setting "a=0.125 to 0.6" --setting "b=0.2 to 0.7" --setting oven=A,B'
    torchal(f'init s --surface "y ~ 0 + a + b + c + a:b + a:oven" --mixture a+b+c {limits}')
    torchal("suggest s -n 8")
    runs = Study("s").runs
    a, b, c = (np.array([run.settings[name] for run in runs]) for name in "abc")
    assert a + b + c == pytest.approx(1, abs=1e-12)
    assert (a.min(), a.max(), b.min(), b.max()) == (0.125, 0.6, 0.2, 0.7)
    assert {run.settings["oven"] for run in runs} == {"A", "B"}


def test_a_message_names_a_flag_where_python_has_a_keyword(torchal):
    Path("de.csv").write_text("conc;rate\n1;1.234\n")
    assert "--decimal . or --decimal ," in torchal(FIT.replace("rates", "de"), fails=True)
    torchal(FIT.replace("fit rates.csv", "init s") + " --data rates.csv")
    assert "add --again." in torchal("import s rates.csv --where batch=A")
