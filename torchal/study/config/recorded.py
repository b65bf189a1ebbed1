"""What the runs that are recorded ask of study.toml."""

from collections.abc import Sequence

from torchal.study.config.schema import FILE, Config
from torchal.study.config.syntax import as_number
from torchal.study.sheets.numerals import spell
from torchal.study.storage.record import Run, describe


def require_settings_of(config: Config, runs: Sequence[Run]) -> None:
    """The file may be edited, but not so that recorded runs lose their meaning."""
    inputs = config.layout.inputs
    if runs and (gone := [name for name in runs[-1].settings if name not in inputs]):
        raise ValueError(
            f"{runs[-1].id} was recorded at {describe(runs[-1].settings)}, but {FILE} no "
            f"longer has {gone[0]}; put it back under [settings], with one value if it is not "
            "to vary, or start a new study."
        )
    _spell_as_recorded(config, runs)
    labels = config.layout.labels
    for run in runs:
        for name in inputs:
            value = run.settings.get(name)
            if not (value in labels[name] if name in labels else isinstance(value, float)):
                now = f"one of the labels {labels[name][:20]}" if name in labels else "a number"
                section = "settings" if name in config.settings else "compounds"
                raise ValueError(
                    f"{run.id} was recorded at {describe(run.settings)}, but {FILE} now has "
                    f"{name} as {now}; undo the change to [{section}], or start a new study."
                )


def _spell_as_recorded(config: Config, runs: Sequence[Run]) -> None:
    """A record in format 1 may have 7, as a label or a number, where the file says 007."""
    for name, labels in config.labels.items():
        recorded = {run.settings.get(name) for run in runs} - set(labels)
        short = {label: spell(x) for label in labels if (x := as_number(label)) is not None}
        if any(isinstance(value, float) for value in recorded):
            config.take_as_numbers(name)
        elif recorded:
            spelt = (short[x] if short.get(x, "") in recorded else x for x in labels)
            config.settings[name] = list(dict.fromkeys(spelt))
