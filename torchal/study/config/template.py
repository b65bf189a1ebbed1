"""The commented study.toml of a new study, and the templates that it and the report come from."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torchal.models import Formula, ResponseSurface
from torchal.study.config import schema
from torchal.study.config.syntax import Mixture
from torchal.study.setup.model import NAMED_CURVES, formula_names
from torchal.study.sheets.numerals import spell
from torchal.study.storage.record import FORMAT

EXAMPLE: dict[str, dict[str, Any]] = {
    "model": {"curve": "ic50"},
    "likelihood": {"sd": 5},
    "parameters": {"E0": 100, "Einf": 0, "IC50": "0.01 to 50", "slope": "0.5 to 2"},
    "settings": {"dose": [0, "100 to 0.01 in 2-fold steps"]},
    "round": {"controls": [{"dose": 0, "runs": 2}]},
    "goal": {"aim": "IC50 within 1.15-fold"},
}
"""What a study that was told no model starts from."""


def render(template: str, values: Mapping[str, Any]) -> str:
    import jinja2  # only `init` and `report` need it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchal.study"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=template.endswith(".html"),
        keep_trailing_newline=True,
    )
    environment.filters.update(toml=_toml, toml_key=_toml_key)
    return environment.get_template(template).render(values)


def new_config(folder_name: str, sections: Mapping[str, Any]) -> str:
    """The text of study.toml. Inputs without settings are left for the user to fill in."""
    content: dict[str, Any] = {key: {} for key in EXAMPLE}
    content |= {"format": FORMAT, "name": schema.slug(folder_name), "seed": 0, "compounds": {}}
    content |= schema.plain(sections)
    if isinstance(content["compounds"], list):
        content["compounds"] = {spell(name): {} for name in content["compounds"]}
    if not content["model"] or list(content["model"]) == ["response"]:
        content = _over_example(content)
    recipe = {key: content[key] for key in schema.Recipe.model_fields}
    checked = schema.validated(schema.Recipe, recipe, schema.FILE)
    if checked.model.formula and content["settings"] and not checked.parameters:
        names = [name for name in formula_names(checked) if name not in content["settings"]]
        recipe["parameters"] = content["parameters"] = dict.fromkeys(names, 1)
        checked = schema.validated(schema.Recipe, recipe, schema.FILE)
    blanks = _inputs(checked)
    if (mixture := content["round"].get("mixture")) is not None:
        blend = Mixture.read(mixture)
        whole = dict.fromkeys(blend.components, f"0 to {spell(blend.total)}")
        content["settings"] = whole | content["settings"]
    content["settings"] = ({key: [] for key in blanks} | content["settings"]) or {"dose": []}
    schema.validated(schema.Config, content, schema.FILE)
    return render(schema.FILE, content | {"curves": NAMED_CURVES})


def _over_example(content: dict[str, Any]) -> dict[str, Any]:
    example = EXAMPLE
    if content["settings"]:  # the example's doses, and its range of IC50s, are in other units
        heights = {name: EXAMPLE["parameters"][name] for name in ("E0", "Einf")}
        example = EXAMPLE | {"settings": {}, "round": {}, "parameters": heights}
    if content["likelihood"].get("family", "gaussian") != "gaussian":
        example = example | {"likelihood": {}}
    return content | {key: section | content[key] for key, section in example.items()}


def _inputs(recipe: schema.Recipe) -> Sequence[str]:
    if recipe.model.formula:
        return Formula(recipe.model.text, dict.fromkeys(recipe.parameters, 1.0)).input_names or ()
    return ResponseSurface(recipe.model.text).input_names if recipe.model.surface else ()


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        entries = ", ".join(f"{_toml_key(k)} = {_toml(v)}" for k, v in value.items())
        return f"{{ {entries} }}" if entries else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return spell(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)
