"""Write reference.md from the package's signatures and docstrings."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
# Interface reference

These are all the public names, each reached as `tal.NAME` after `import torchal as tal`. The
command has [its own reference](study-reference.md). `make reference` writes this page from the
docstrings.

- Tensors, NumPy arrays, lists and data frames are all taken as data. Results are float64 tensors on
  the model's device.
- Inputs are rows, `(n, k)`. A 1-D array is one input, and images and sequences keep their shape.
  Outputs and responses are `(n,)` or `(n, c)`, and are never broadcast.
- P is the number of trainable parameters, in the order of `named_parameters()`.
- No call changes your module, the global random state or the default dtype.
"""
SECTIONS = {
    "models": "Models",
    "estimation": "Fitting",
    "design": "Designs",
    "pool": "Pools",
    "learning": "The loop, risk and theory",
    "study": "Studies",
    "plot": "Plots",
    "errors": "Errors",
}
ONLY_RECEIVED = {
    *("AutoStage", "Batch", "ExactDesign", "Fit", "Fits", "Interval", "LabelCount"),
    *("LackOfFit", "OptimalDesign", "PilotStage", "Result", "Risk", "ScoredDesign"),
    *("Selection", "Setting", "Stage", "State"),
    *("ErrorEstimate", "PoolResult", "PoolState"),
}
"""Users do not construct these, so their signatures are left out."""
NOT_FOR_SUBCLASSING = {"Criterion", "Space"}
"""Their members serve the solvers, and may change."""
EXTENSION_POINTS = {"Likelihood", "Strategy"}
"""Their members are described once, here, and not again under each subclass."""


def page() -> str:
    package = griffe.load("torchal", search_paths=[PAGE.parents[1]])
    parts = [INTRODUCTION]
    for layer, title in SECTIONS.items():
        module, prefix = import_module(f"torchal.{layer}"), "plot." * (layer == "plot")
        parts.append(f"## {title}\n")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            thing = getattr(module, name)
            parts.extend(entry(prefix + name, thing, package))
    return "\n".join(parts)


def entry(name: str, thing: Any, package: Any) -> Iterator[str]:
    yield f"### {name}\n"
    bases = [base.__name__ for base in getattr(thing, "__mro__", ())]
    if name not in ONLY_RECEIVED and "Exception" not in bases and not inspect.isabstract(thing):
        yield f"`{name}{signature(thing)}`\n"
    yield f"{inspect.cleandoc(thing.__doc__)}\n"
    if NOT_FOR_SUBCLASSING.intersection(bases) or EXTENSION_POINTS.intersection(bases[1:]):
        return
    if bases and (rows := list(members(thing, package))):
        yield "\n".join(["| Member | Meaning |", "|---|---|", *rows, ""])


def members(owner: type, package: Any) -> Iterator[str]:
    described = package.modules_collection[f"{owner.__module__}.{owner.__name__}"]
    is_split = owner.__name__ == "Fit"  # over private base classes
    bases = [*reversed(described.mro())] * is_split
    for name, member in (item for each in (*bases, described) for item in each.members.items()):
        if member.docstring and not name.startswith("_"):
            call = signature(getattr(owner, name)) if member.is_function else ""
            meaning = " ".join(member.docstring.value.split("\n\n")[0].split()).replace("|", r"\|")
            yield f"| `{name}{call}` | {meaning} |"


def signature(function: Any) -> str:
    """Names and defaults; the types are in the source, where editors find them."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


if __name__ == "__main__":
    PAGE.write_text(page())
