"""The `torchal` command: arguments in, text out. It imports only what a command needs."""

import io
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchal.process import hurried, is_ours

if TYPE_CHECKING:
    from torchal.study import Sheet, Study

Command = Callable[..., None]

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_KEYWORD = re.compile(r"`([a-z_]+)=(?:True|(NAME|N|FILE\.py:NAME|'[.,]'))`")
_CURVES = (
    "ic50, four-parameter-logistic, michaelis-menten, emax, exponential-decay, one-compartment"
)


def _together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _named(items: Sequence[str], form: str) -> dict[str, str]:
    found = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not name or not equals or name in found:
            raise click.BadParameter(f"{item!r} is not valid; write {form}, each name once.")
        found[name] = value
    return found


def _pairs(*names: str, metavar: str = "NAME=VALUE", help: str) -> Callable[[Command], Command]:
    """A repeatable option, which arrives as a dict."""
    return click.option(
        *names,
        multiple=True,
        metavar=metavar,
        callback=lambda _, __, items: _named(items, metavar),
        help=help,
    )


def _flag(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, is_flag=True, help=help)


_folder = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
_module = click.option("--module", metavar="FILE.py:NAME", help="Run this code for the model.")
_study = _together(_folder, _module)
_where = _pairs("--where", metavar="COLUMN=VALUE", help="Use only these rows.")
_json = _flag("--json", "as_json", help="Print JSON.")
_reading = _together(
    click.option(
        "--decimal", type=click.Choice(".,"), help="The decimal mark, if 1,234 is unclear."
    ),
    click.option("--worksheet", metavar="NAME", help="Which sheet of a workbook to read."),
    click.option("--encoding", metavar="NAME", help="A code page other than Windows-1252."),
)
_model = _together(
    click.option("--formula", help='Such as "rate ~ Vm*conc/(K+conc)".'),
    click.option("--curve", metavar="NAME", help=f"One of {_CURVES}."),
    click.option("--surface", help='A linear model, such as "yield ~ (time + temp)**2".'),
    _module,
    click.option("--response", metavar="COLUMN", help="The results, if no formula names them."),
    click.option("--dose", metavar="AMOUNT|COLUMN", help="For one-compartment; by default, 1."),
    _pairs("--start", "--guess", "start", help='A guess, K=0.1, or a range, "K=0.01 to 50".'),
    _pairs("--fix", help="Hold a parameter at a value."),
    click.option("--positive", multiple=True, metavar="NAME", help="Keep a parameter above 0."),
    click.option("--prior-sd", type=float, help="A normal prior around 0 on every parameter."),
    click.option(
        "--likelihood",
        type=click.Choice(["gaussian", "bernoulli", "binomial", "poisson"], case_sensitive=False),
        help="Gaussian by default. For the others, the model gives a logit or a log rate.",
    ),
    click.option("--link", type=click.Choice(["logit", "probit", "cloglog"]), help="For chances."),
    click.option(
        "--power", metavar="P|auto", help="Noise goes as the mean to this; 0 is constant."
    ),
    click.option("--lower-limit", type=float, help="The limit of detection, for <LOD."),
    click.option("--upper-limit", type=float, help="The top of the assay's range, for OVER."),
    click.option("--seed", type=int, default=0, help="For plans, run orders and restarts."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="torchal")
def commands() -> None:
    """Fit a curve, and find out which measurements to make next.

    A campaign is `init`, then `suggest` and `tell` for each round, until `status` says that the
    goal is met.
    """


@commands.command()
@click.argument("data", type=_FILE)
@_model
@click.option("--input", "inputs", multiple=True, metavar="COLUMN", help="A curve's or module's.")
@click.option("--sd", type=float, help="The noise, if it is known.")
@click.option("--trials", metavar="COLUMN|N", help="The tries behind each binomial count.")
@_where
@click.option("--by", metavar="COLUMN", help="Give each group, such as a compound, its own curve.")
@click.option("--share", multiple=True, metavar="NAME", help="A parameter that --by groups share.")
@click.option("--reference", metavar="LABEL", help="Give ratios to this one of the --by groups.")
@click.option(
    "--random", metavar="COLUMN[:NAMES]", help="Groups, such as days, that vary at random."
)
@click.option("--errors", type=click.Choice(["sandwich"]), help="Take them from the residuals.")
@click.option("--plot", type=_OUTPUT, help="Draw the fit in this PNG, SVG or PDF file.")
@_json
@_reading
def fit(data: Path, plot: Path | None, as_json: bool, **options: Any) -> None:
    """Fit a model to a table: a text file, or an xlsx, xls or ods workbook."""
    from torchal.study.fit_table import fit_table
    from torchal.study.setup.groups import Grouping

    if not any(options[kind] for kind in ("formula", "curve", "surface", "module")):
        raise click.UsageError("Name the model with --formula, --curve, --surface or --module.")
    names = ("inputs", "sd", "trials", "where", "module", "errors")
    grouping = Grouping(*(options[name] for name in ("by", "share", "reference", "random")))
    how = {name: options[name] for name in names}
    fitted = fit_table(_sheet(data, options), _sections(options), grouping=grouping, **how)
    if plot is not None:
        fitted.draw(plot)
    _show(fitted, as_json)


@commands.command()
@_folder
@_model
@_pairs("--setting", help='What the lab can make: "dose=0, 100 to 0.01 in 2-fold steps".')
@click.option("--sd", type=float, help="A guess at the noise, for forecasts.")
@click.option("--trials", type=int, help="The tries in one binomial run.")
@click.option(
    "--control",
    multiple=True,
    metavar="TEXT",
    callback=lambda _, __, texts: [_named(text.split(","), "dose=0,runs=2") for text in texts],
    help="In every round: dose=0,runs=2.",
)
@click.option("--shared", multiple=True, metavar="NAME", help="A setting that a round must share.")
@click.option("--round-sd", type=float, help="The sd between rounds, if known: 0.1 is 10%.")
@click.option("--mixture", metavar="SUM", help='Such as "oil + wax + water = 100".')
@click.option("--goal", multiple=True, help='Such as "IC50 within 1.15-fold".')
@click.option(
    "--compound",
    multiple=True,
    metavar="NAME[=GOAL]",
    help="One of several that share the rounds, with any goal of its own.",
)
@click.option(
    "--plate", type=click.Choice(["96", "384"]), help="Give each run a well, and map them."
)
@_flag("--no-edges", help="Leave the plate's outermost wells empty.")
@click.option("--data", type=_FILE, help="Earlier results to import.")
@_reading
def init(folder: Path, data: Path | None, **options: Any) -> None:
    """Start a study: write a commented study.toml.

    With no model, it is an IC50 study, ready to edit.
    """
    from torchal.study import Study
    from torchal.study.config.syntax import with_numbers

    sections = _sections(options)
    sections["likelihood"] |= {"sd": options["sd"], "trials": options["trials"]}
    goals = _named(
        [f"{each}=" if "=" not in each else each for each in options["compound"]], "NAME"
    )
    study = Study.create(
        folder,
        data=data and _sheet(data, options),
        module=options["module"],
        settings={name: values or [] for name, values in options["setting"].items()},
        round={
            "controls": list(map(with_numbers, options["control"])) or None,
            "shared": options["shared"] or None,
            "mixture": options["mixture"],
            "sd": options["round_sd"],
            "plate": options["plate"] and int(options["plate"]),
            "edges": False if options["no_edges"] else None,
        },
        goal={"aim": options["goal"] or None},
        compounds={name: {"aim": goal or None} for name, goal in goals.items()},
        **sections,
    )
    imported = f", and imported {len(study.runs)} rows" if data else ""
    command = f"torchal suggest {shlex.quote(str(folder))}"
    click.echo(f"Wrote {folder / 'study.toml'}{imported}. Check it, then run `{command}`.")


@commands.command()
@_study
@click.option("-n", "--runs", type=click.IntRange(min=1), help="How many, controls included.")
@click.option(
    "-o", "--out", type=_OUTPUT, help="The sheet. By default, FOLDER/round-N.csv and .xlsx."
)
@_flag("--xlsx", help="Write round-N.xlsx alone.")
@_flag("--more", help="Book another round while the latest awaits results.")
@_flag("--replace", help="Withdraw the latest round, and plan it again.")
def suggest(
    folder: Path, module: str | None, runs: int | None, out: Path | None, **how: bool
) -> None:
    """Plan the next round, and write its sheet."""
    _show(_open(folder, module).suggest(runs, sheet=out, **how))


@commands.command()
@_study
@click.argument("sheet", type=_FILE)
@_flag("--correct", help="Let the sheet replace results that are already recorded.")
@_flag("--again", help="These are new runs, though they equal imported ones.")
@click.option("--round", type=click.IntRange(min=1), help="Which plate a reader's grid is.")
@_reading
def tell(folder: Path, module: str | None, sheet: Path, **options: Any) -> None:
    """Record the results in a filled-in sheet, or in a plate reader's grid.

    A blank result is still pending. Write "failed" or "<LOD" in its place, or "excluded" in the
    status column. If another setting was applied, type it over the planned one.
    """
    how = {name: options[name] for name in ("correct", "again", "round")}
    _show(_open(folder, module).tell(_sheet(sheet, options), **how))


@commands.command("import")
@_study
@click.argument("data", type=_FILE)
@_flag("--again", help="These are new runs, though they look like earlier or pending ones.")
@_flag("--new-only", help="Skip the rows that equal recorded ones, and add the rest.")
@_where
@_reading
def import_(folder: Path, module: str | None, data: Path, **options: Any) -> None:
    """Add results of runs that were not suggested."""
    how = {name: options[name] for name in ("where", "again", "new_only")}
    _show(_open(folder, module).add(_sheet(data, options), **how))


@commands.command()
@_study
@_json
def status(folder: Path, module: str | None, as_json: bool) -> None:
    """Show the estimates, and how far off the goal is."""
    _show(_open(folder, module).status(), as_json)


@commands.command()
@_study
@click.argument("plan", type=_FILE)
@click.option("--compound", metavar="NAME", default="", help="Which of several the plan is for.")
@_reading
def score(folder: Path, module: str | None, plan: Path, **options: Any) -> None:
    """Compare your own plan with the suggested one.

    PLAN has a column for each setting, and a row for each run or else a "replicates" column.
    """
    click.echo(str(_open(folder, module).score(_sheet(plan, options), options["compound"])))


@commands.command()
@_study
@click.option("-o", "--out", type=_OUTPUT, help="The page. By default, FOLDER/report.html.")
def report(folder: Path, module: str | None, out: Path | None) -> None:
    """Write the study up as one HTML page."""
    click.echo(f"Wrote {_open(folder, module).report(out)}.")


@commands.command()
@_study
@click.argument("sheet", type=_OUTPUT)
def export(folder: Path, module: str | None, sheet: Path) -> None:
    """Write every run to a new CSV or xlsx file."""
    click.echo(f"Wrote {_open(folder, module).export(sheet)}.")


@commands.command()
@click.option("--plot", type=_OUTPUT, default="demo.png", show_default=True, help="The picture.")
def demo(plot: Path) -> None:
    """Show active learning against passive."""
    from torchal.demo import demo

    click.echo(demo(plot))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 if it failed, and with 2 if its arguments were wrong."""
    if arguments is not None or not is_ours():
        return _run(arguments)
    with hurried(runs_other_code=any(each.startswith("--module") for each in sys.argv)):
        return _run(None)


def _run(arguments: Sequence[str] | None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        commands.main(arguments, prog_name="torchal", windows_expand_args=False)
    except Exception as error:
        if os.environ.get("TORCHAL_TRACEBACK"):
            raise
        click.echo(f"Error: {_with_flags(_explained(error))}", err=True)
        sys.exit(1)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, ValueError):
        return str(error)
    return f"{type(error).__name__}: {error} (set TORCHAL_TRACEBACK=1 to see where)"


def _sections(options: dict[str, Any]) -> dict[str, Any]:
    """The options that describe a model, under their names in study.toml."""
    from torchal.study.config.syntax import parameter_section, with_numbers

    if options["dose"] and not options["curve"]:
        raise click.UsageError("--dose goes with --curve one-compartment.")
    dose = with_numbers({"dose": options["dose"]})
    family = options["likelihood"] or (None if options["trials"] is None else "binomial")
    noise = {key: options[key] for key in ("link", "lower_limit", "upper_limit")}
    keys = ("formula", "curve", "surface", "module", "response", "prior_sd")
    return {
        "model": {key: options[key] for key in keys} | dose,
        "likelihood": {"family": family} | noise | with_numbers({"power": options["power"]}),
        "parameters": parameter_section(options["start"], options["fix"], options["positive"]),
        "seed": options["seed"],
    }


def _open(folder: Path, module: str | None) -> "Study":
    from torchal.study import Study

    return Study(folder, module=module)


def _sheet(path: Path, options: dict[str, Any]) -> "Sheet":
    from torchal.study import Sheet

    return Sheet(path, options["decimal"], options["worksheet"], options["encoding"])


def _show(result: Any, as_json: bool = False) -> None:
    if as_json:
        click.echo(json.dumps(result.as_json(), indent=2, allow_nan=False))
    else:
        click.echo(_with_flags(str(result)))


def _with_flags(text: str) -> str:
    """Messages name Python's keywords, such as `correct=True`, and here those are flags."""
    return _KEYWORD.sub(
        lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".strip().replace("'", ""),
        text,
    )
