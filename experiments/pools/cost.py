"""What picking costs: in forward passes of a real transformer, and beside bmdal_reg.

Times are CPU seconds on one thread. It needs transformers and peft, and downloads MiniLM.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch.utils.data import DataLoader

import torchal as tal
from experiments import common
from experiments.benchmarks.pool_selection import CASES
from experiments.benchmarks.timing import use_one_thread
from experiments.pools.pickers import PEERS, PICKERS

_MODEL, _PICKS = "sentence-transformers/all-MiniLM-L6-v2", 64


def cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def transformer_rows(count: int) -> Iterator[common.Row]:
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    texts = pd.read_csv(common.reference_data("pools", "banking77_text.csv"))["text"][:count]
    items = [dict(tokenizer(text)) for text in texts]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    pool: DataLoader[Any] = DataLoader(items, 32, collate_fn=collate)  # type: ignore[arg-type]

    def classifier(classes: int) -> Any:
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(_MODEL, num_labels=classes).eval()

    plain, lora = classifier(77), peft.LoraConfig(task_type="SEQ_CLS", r=8, init_lora_weights=False)
    with torch.inference_mode():
        plain(**next(iter(pool)))  # a first call is not timed
        forward = cpu_seconds(lambda: [plain(**batch).logits for batch in pool])
        by_length = sorted(items, key=lambda item: len(item["input_ids"]))
        batches = (collate(by_length[first : first + 32]) for first in range(0, count, 32))
        unpadded = cpu_seconds(lambda: [plain(**batch).logits for batch in batches])
    cases = {
        "a head of 2 classes": (classifier(2), ["classifier"]),
        "a head of 77 classes": (plain, ["classifier"]),
        "LoRA": (peft.get_peft_model(classifier(77), lora), None),
    }
    for case, (module, names) in cases.items():
        model, start = tal.Model(module, tal.Categorical()), time.process_time()
        way = tal.select(model, pool, _PICKS, parameters=names).derivatives.way
        seconds = time.process_time() - start
        passes = {"forward passes": seconds / forward, "if sorted by length": seconds / unpadded}
        yield {"case": case, "rows": count, "way": way, **passes}


def peer_rows(picks: int) -> Iterator[common.Row]:
    for case in (case for case in CASES if case.rows == 20_000):
        model, pool, given = case.build(0, "cpu")
        row: dict[str, Any] = {"case": case.network, "rows": case.rows, "picks": picks}
        for method in ["torchal", *PEERS]:
            PICKERS[method](model, pool[:64], given, 2, 0)  # imports and first calls are not timed
            row[method] = cpu_seconds(partial(PICKERS[method], model, pool, given, picks, 0))
        if case.network == "convolutional":  # the peer leaves the convolutions out
            job = partial(tal.select, model, pool, picks, given=given, parameters=["5"])
            row["torchal, linear layer alone"] = cpu_seconds(job)
        yield row


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--rows", type=int, default=2000, help="of the transformer's pool")
    arguments = options.parse_args()
    use_one_thread()
    peers = (row for picks in (_PICKS, 256) for row in peer_rows(picks))
    for name, rows in ("transformer", transformer_rows(arguments.rows)), ("peers", peers):
        common.print_table(table := list(rows))
        common.save(arguments.output, f"pool_cost_{name}", table)


if __name__ == "__main__":
    main()
