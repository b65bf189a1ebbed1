"""Fine-tune all-MiniLM-L6-v2's last layer on Banking77 through the loop, beside random and margin.

This is the model of docs/labelling.md. Its frozen layers are run once for all the seeds, and the
pool holds what they give. The first run downloads the model from the Hugging Face hub.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchal as tal
from experiments import common
from experiments.labelling.margin import margin
from torchal.numerics.streams import Streams

NAME = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES, TOKENS, POOL, HELD, BATCH, ROUNDS, EPOCHS = 77, 24, 2000, 1000, 77, 4, 3
STRATEGIES: dict[str, Any] = {"torchal": tal.Auto(), "margin": margin, "random": tal.Passive()}


class Top(nn.Module):
    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(width, CLASSES)

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        real = attention_mask[..., None]
        states = self.layer(states, attention_mask=-1e9 * (1 - real.mT[:, None].to(states)))
        return self.head((states * real).sum(1) / real.sum(1))


def train(seed: int, module: Top, x: dict[str, Tensor], y: Tensor) -> Top:
    # Every strategy gets the same shuffles and dropout at each number of labels.
    draw = Streams(seed, range(1), y.device).uniform(f"train {len(y)}")
    torch.manual_seed(int(draw * 2**31))
    rates = {module.layer: 1e-4, module.head: 1e-2}
    optimiser = torch.optim.AdamW([{"params": m.parameters(), "lr": r} for m, r in rates.items()])
    module.train()
    for _ in range(EPOCHS):
        for part in torch.randperm(len(y)).split(16):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(**tal.take(x, part)), y[part]).backward()
            optimiser.step()
    return module


def load() -> tuple[nn.Module, dict[str, Tensor], Tensor]:
    """The last layer, what it takes for each text, and the classes."""
    from transformers import AutoModel, AutoTokenizer  # slow to import

    with common.reference_data("pools", "banking77_text.csv").open(newline="") as file:
        records = list(csv.DictReader(file))[: POOL + HELD]
    _, classes = np.unique([record["category"] for record in records], return_inverse=True)
    options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    tokens = AutoTokenizer.from_pretrained(NAME)([record["text"] for record in records], **options)
    body = AutoModel.from_pretrained(NAME)
    last = body.encoder.layer.pop(-1)
    with torch.no_grad():
        parts = torch.arange(len(records)).split(100)
        states = torch.cat([body(**tal.take(tokens, part)).last_hidden_state for part in parts])
    rows = {"states": states, "attention_mask": tokens["attention_mask"]}
    return last, rows, torch.from_numpy(classes)


def curves(layer: nn.Module, rows: dict[str, Tensor], y: Tensor, seed: int) -> Iterator[common.Row]:
    torch.manual_seed(seed)
    pool, held = torch.randperm(len(y)).split([POOL, HELD])
    model = tal.Model(Top(layer, rows["states"].shape[2]), tal.Categorical())
    for name, strategy in STRATEGIES.items():
        population, began = tal.Pool(tal.take(rows, pool)), time.process_time()
        trainer = tal.Trainer(
            model, strategy, population, ROUNDS * BATCH, batch=BATCH, train=partial(train, seed)
        )
        state = trainer.start(seed)
        while not state.done:
            asked = trainer.ask(state)
            state = trainer.tell(state, asked, y[pool[asked]])
            predicted = trainer.result(state).fit.predict(tal.take(rows, held)).argmax(1)
            error = float((predicted != y[held]).double().mean())
            row = {"strategy": name, "seed": seed, "labels": state.spent, "error": error}
            print(row, f"{time.process_time() - began:.0f} CPU s", flush=True)
            yield row


def main(options: argparse.Namespace) -> None:
    loaded, seeds = load(), range(options.seed, options.seed + options.replicates)
    runs = [row for seed in seeds for row in curves(*loaded, seed)]
    figure, table = Figure(figsize=(4.5, 3)), []
    axes = figure.subplots()
    for name in STRATEGIES:
        errors = np.reshape([r["error"] for r in runs if r["strategy"] == name], (-1, ROUNDS)).T
        curve = [
            {
                "strategy": name,
                "labels": BATCH * number,
                "error": each.mean(),
                "stderr": each.std() / max(len(each) - 1, 1) ** 0.5,
            }
            for number, each in enumerate(errors, 1)
        ]
        common.draw_band(axes, curve, "labels", "error", "stderr", label=name, marker="o")
        table += curve
    axes.set(xlabel="Labels", ylabel="Test error", title="all-MiniLM-L6-v2 on Banking77")
    axes.legend()
    common.print_table(table)
    common.save(options.output, "transformer", table, figure)


if __name__ == "__main__":
    main(common.parser(__doc__, replicates=8).parse_args())
