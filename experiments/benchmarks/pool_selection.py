"""Time, peak memory and quality of `select` beside bmdal_reg's BAIT and LCMD.

Every method makes 256 picks after 256 labelled rows, on one thread of its own process. On the
classifier and the convolutional network the peer solves an easier problem: it sums the outputs and
sees only linear layers. With --device cuda, torchal runs alone.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.timing import in_new_process, report, timed, use_one_thread
from experiments.common import parser
from experiments.pools.networks import convolutional, perceptron
from experiments.pools.pickers import PEER_NOISE, PEERS, PICKERS

PICKS = LABELLED = 256
_SCORED_ROWS = 20_000
_PEER_LIMIT = 100_000


class Case(NamedTuple):
    network: str
    rows: int

    def build(self, seed: int, device: str) -> tuple[tal.Model, Tensor, Tensor]:
        """The model, the pool and the labelled inputs."""
        torch.manual_seed(seed)
        if self.network == "convolutional":
            module, shape = convolutional(10), [1, 8, 8]
        else:
            module, shape = perceptron(10, 512, 1 if self.network == "regression" else 100), [10]
        likelihood = tal.Gaussian() if self.network == "regression" else tal.Categorical()
        given, pool = (torch.randn(count, *shape).to(device) for count in (LABELLED, self.rows))
        return tal.Model(module.to(device), likelihood), pool, given


CASES = [
    *(Case("regression", rows) for rows in (20_000, 100_000, 1_000_000)),
    Case("100 classes", 20_000),
    Case("convolutional", 20_000),
]


def run(case: Case, method: str, seed: int, device: str) -> tuple[float, list[int], float]:
    """The seconds, the picks, and the peak megabytes on a GPU."""
    model, pool, given = case.build(seed, device)
    PICKERS[method](model, pool[:64], given, 2, seed)  # imports and first calls are not timed
    repeats = 1 if device == "cpu" else 2
    seconds, picks = timed(lambda: PICKERS[method](model, pool, given, PICKS, seed), repeats)
    return (
        seconds,
        picks.tolist(),
        0 if device == "cpu" else torch.cuda.max_memory_allocated() / 2**20,
    )


def layer_gradients(network: nn.Module, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each linear layer's inputs, with a 1 for the bias, and the slopes in its outputs."""
    inputs, outputs = [], []
    for layer in network.children():
        before, x = x, layer(x)
        if isinstance(layer, nn.Linear):
            inputs.append(nn.functional.pad(before.detach(), (0, 1), value=1).double())
            outputs.append(x)
    slopes = torch.autograd.grad(x.sum(), outputs)
    return list(zip(inputs, map(Tensor.double, slopes), strict=True))


def remaining_variance(network: nn.Module, labelled: Tensor, population: Tensor) -> float:
    """The trace criterion over all the parameters, with no sketch, at the peer's ridge.

    It is computed from the gradients' inner products, and given as a share of its prior value.
    """
    known = layer_gradients(network, labelled)

    def kernel(others: list[tuple[Tensor, Tensor]]) -> Tensor:
        pairs = zip(known, others, strict=True)
        return torch.stack([(a @ b.T) * (g @ h.T) for (a, g), (b, h) in pairs]).sum(0)

    gram = kernel(known)
    gram.diagonal().add_(PEER_NOISE**2 * gram.diagonal()[:LABELLED].mean())
    lower, prior, explained = torch.linalg.cholesky(gram), 0.0, 0.0
    for rows in population.split(2048):
        others = layer_gradients(network, rows)
        prior += sum(float(a.square().sum(1) @ g.square().sum(1)) for a, g in others)
        explained += (
            float(torch.linalg.solve_triangular(lower, kernel(others), upper=False).norm()) ** 2
        )
    return 1 - explained / prior


def measure(case: Case, seed: int, device: str) -> list[dict[str, object]]:
    peers = PEERS if device == "cpu" and case.rows <= _PEER_LIMIT else []
    scored = case.network == "regression"
    model, pool, given = case.build(seed, device)
    table: list[dict[str, object]] = []
    for method in ["torchal", *peers, *(["random"] if scored else [])]:
        row: dict[str, object] = {**case._asdict(), "method": method}
        if method == "random":
            picks = PICKERS[method](model, pool, given, PICKS, seed).tolist()
        else:
            (seconds, picks, on_gpu), peak = in_new_process(run, case, method, seed, device)
            if method == "torchal":
                own = seconds
            row |= {"seconds": seconds, "times torchal": seconds / own, "peak MB": on_gpu or peak}
        if scored:
            labelled = torch.cat([given, pool[picks]])
            row["criterion"] = remaining_variance(model.module, labelled, pool[:_SCORED_ROWS])
        table.append(row)
    return table


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--most-rows", type=int, default=1_000_000, help="skip larger pools")
    arguments = options.parse_args()
    use_one_thread()
    cases = [case for case in CASES if case.rows <= arguments.most_rows]
    table = [row for case in cases for row in measure(case, arguments.seed, arguments.device)]
    suffix = "" if arguments.device == "cpu" else "_cuda"
    report(arguments.output, f"pool_selection{suffix}", table)


if __name__ == "__main__":
    main()
