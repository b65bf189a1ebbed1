"""Telling 2 from 1 in 8x8 binary digits, by regression and by the Bernoulli likelihood.

The images are scikit-learn's copy of UCI's optical digits (Alpaydin and Kaynak), cut at half their
grey scale. Each replicate splits them into a pool and a test set.
"""

import argparse
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import sem
from sklearn.datasets import load_digits

import torchal as tal
from experiments import common

REPLICATES = 40
BUDGETS = (4, 8, 12, 16, 24, 32, 48, 64)
POOL_SIZE = 180
# Fewer labels than the 65 parameters need a prior. These suit outputs of size 1 and logits of 5.
METHODS = {
    "Regression": (tal.Gaussian(sd=0.2), 0.1, 0.5),
    "Bernoulli": (tal.Bernoulli(), 1.0, 0.0),
}
"""Each one's likelihood, prior sd, and the output above which an image is called a 2."""


@cache
def load() -> tuple[np.ndarray, np.ndarray]:
    """The distinct images, as pixels of -0.5 and 0.5, and labels that are 1 for a 2."""
    pixels, digit = load_digits(return_X_y=True)
    wanted = np.isin(digit, (1, 2))
    images, first = np.unique((pixels[wanted] >= 8) - 0.5, axis=0, return_index=True)
    return images, (digit[wanted][first] == 2).astype(float)


def classifier(method: str, device: str = "cpu") -> tal.Model:
    module = torch.nn.Linear(64, 1, device=device)
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    likelihood, prior_sd, _ = METHODS[method]
    return tal.Model(module, likelihood, prior_sd)


def error_rates(
    method: str, active: bool, seed: int, budgets: Sequence[int] = BUDGETS, device: str = "cpu"
) -> list[float]:
    """The share of one split's test images that are misread, after each number of labels."""
    images, labels = load()
    pool, test = np.split(np.random.default_rng(seed).permutation(len(images)), [POOL_SIZE])
    model, x, y = classifier(method, device), images[pool], labels[pool]
    if active:
        strategy = tal.Sequential(tal.Points(x), tal.DOptimal(), repeats=False)
        trainer = tal.Trainer(model, strategy, x, max(budgets))
        result = trainer.run(tal.Replay(x, y).oracle, seed)
        x, y = result.x.cpu().numpy(), result.y.cpu().numpy()
    outputs = [tal.fit(model, x[:count], y[:count]).predict(images[test]) for count in budgets]
    calls = torch.stack(outputs).cpu().numpy() > METHODS[method][2]
    return (calls != labels[test]).mean(1).tolist()


def draw(rows: list[common.Row]) -> Figure:
    figure = Figure(figsize=(7.2, 3.7))
    top, bottom = figure.subfigures(2, height_ratios=[1, 5.5], squeeze=False)[:, 0]
    images, labels = load()
    shown = np.random.default_rng(0).permutation(len(images))[:14]
    for axes, index in zip(top.subplots(1, len(shown)), shown, strict=True):
        axes.imshow(images[index].reshape(8, 8), cmap="Greys")
        axes.set_title(f"$y$ = {labels[index]:.0f}", loc="center", fontsize=8)
        axes.set_axis_off()
    titles = ("(a) Regression, threshold 0.5", "(b) Bernoulli likelihood")
    for axes, method, title in zip(
        bottom.subplots(1, 2, sharey=True), METHODS, titles, strict=True
    ):
        for selection, colour in (("Random", common.GREY), ("Active", common.BLUE)):
            curve = [r for r in rows if (r["method"], r["selection"]) == (method, selection)]
            style = {"label": selection, "color": colour, "marker": "o"}
            common.draw_band(axes, curve, "labels", "error", "stderr", **style)
        axes.set(title=title, xlabel="Labels", ylabel="Test error rate", yscale="log")
        axes.set_yticks([0.02, 0.05, 0.1, 0.2], labels=["2%", "5%", "10%", "20%"])
        axes.tick_params(which="minor", labelleft=False)
        axes.label_outer()
        axes.legend()
    return figure


def main(options: argparse.Namespace) -> None:
    seeds = range(options.seed * options.replicates, (options.seed + 1) * options.replicates)
    rows: list[common.Row] = []
    for method in METHODS:
        for selection in ("Random", "Active"):
            active = selection == "Active"
            rates = np.array([error_rates(method, active, s, device=options.device) for s in seeds])
            rows += [
                {
                    "method": method,
                    "selection": selection,
                    "labels": count,
                    "error": float(column.mean()),
                    "stderr": float(sem(column)),
                }
                for count, column in zip(BUDGETS, rates.T, strict=True)
            ]
    common.print_table(rows)
    common.save(options.output, "lecture_digits", rows, draw(rows))


if __name__ == "__main__":
    main(common.parser(__doc__, replicates=REPLICATES).parse_args())
