import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.pool import networks
from tests.pool.networks import Wired, jacobian, normal, perceptron
from torchal.models.derivatives.checks import checked_copy
from torchal.pool.gradients import Network
from torchal.pool.layers import Outer
from torchal.pool.sketch import Sketch


def each_output(outputs, rows):
    return torch.eye(outputs.shape[1]).expand(len(outputs), -1, -1)


def network_of(module, rows, term_cost=1):
    return Network(checked_copy(module, rows, frozen=()), term_cost)


def formed(network, terms, count):
    total = {name: torch.zeros(count, *value.shape) for name, value in network.parameters.items()}
    for name, term in terms:
        if isinstance(term, Outer):
            left = term.left
            if not left.is_floating_point():
                left = functional.one_hot(left, total[name].shape[1]).float()
            term = left.mT @ term.right
        total[name] += term.view_as(total[name])
    return torch.cat([value.reshape(count, -1) for value in total.values()], 1)


@pytest.mark.parametrize("make", networks.ZOO)
@pytest.mark.parametrize("term_cost", [1, 1000])
def test_gradients_match_plain_autograd(make, term_cost):
    torch.manual_seed(0)
    module, rows = make()
    network, before = network_of(module, rows, term_cost), rows.clone()
    found = [formed(network, terms, 7) for terms in network.gradients(rows, each_output)]
    assert module.training
    assert rows.equal(before)
    expected = jacobian(module.eval(), rows).float()
    torch.testing.assert_close(torch.stack(found, 1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "factored"),
    [
        (networks.convolutional, {"0.weight", "7.weight"}),
        (networks.convolution_kinds, {"bare", "volume.weight", "line.weight"}),
        (networks.tied_embedding, {"words.weight"}),
        (networks.transformer, {"layer.linear1.weight", "layer.linear2.weight", "head.weight"}),
        (networks.reused_and_bare, {"twice.weight"}),
        (networks.bias_free, {"0.weight", "2.weight"}),
        (networks.aliased, {"layer.weight"}),
    ],
)
def test_linear_and_embedding_gradients_are_never_formed(make, factored):
    module, rows = make()
    terms = next(network_of(module, rows).gradients(rows, each_output))
    assert {name for name, term in terms if isinstance(term, Outer)} == factored


@pytest.mark.parametrize("make", [networks.convolutional, networks.tied_embedding])
@pytest.mark.parametrize("width", [5, 32])
def test_sketches_keep_inner_products_on_average(make, width):
    torch.manual_seed(0)
    module, rows = make()
    network = network_of(module, rows)
    terms = next(network.gradients(rows, each_output))
    sketches = torch.stack([Sketch(network.parameters, width, seed)(terms) for seed in range(300)])
    products = (sketches @ sketches.mT).double()
    exact = jacobian(module.eval(), rows)[:, 0]
    assert ((products.mean(0) - exact @ exact.T).abs() < 4 * products.std(0) / 300**0.5).all()
    lengths = exact.norm(dim=1)
    assert (products.std(0) < (4 / width) ** 0.5 * lengths.outer(lengths)).all()


@pytest.mark.parametrize(
    "make",
    [networks.positional, networks.recurrent, networks.recurrent_kinds, networks.convolution_kinds],
)
def test_one_pass_serves_all_rows(make):
    module, rows = make()
    network, passes = network_of(module, rows), []
    next(network.gradients(rows, lambda y, x: passes.append(len(y)) or each_output(y, x)))
    assert passes == [7]


@pytest.mark.parametrize("columns", [32, 31, 30, 64])
def test_the_gradient_of_one_input_is_spread_over_the_buckets(columns):
    gradients = torch.zeros(1, 25, columns)
    gradients[:, :, 3] = 1
    sketch = Sketch({"weight": gradients[0]}, 32, seed=0)([("weight", gradients)])
    assert sketch.count_nonzero() == 25


def test_a_token_is_sketched_as_its_one_hot_vector():
    sketch = Sketch({"table": torch.empty(12, 6)}, 8, seed=0)
    tokens, slopes = networks.tokens(7), normal(7, 5, 6)
    expected = sketch([("table", Outer(functional.one_hot(tokens, 12).float(), slopes))])
    torch.testing.assert_close(sketch([("table", Outer(tokens, slopes))]), expected)


@pytest.mark.parametrize("term_cost", [1, 1000])
def test_a_repeated_token_counts_each_time(term_cost):
    module = nn.Sequential(nn.Embedding(4, 1, scale_grad_by_freq=True), nn.Flatten())
    module, rows = Wired(lambda m, x: m.body(x).sum(1), body=module), torch.tensor([[1, 1, 2]] * 2)
    network = network_of(module, rows, term_cost)
    found = formed(network, next(network.gradients(rows, each_output)), 2)
    assert found.tolist() == [[0, 2, 1, 0]] * 2


def test_category_numbers_are_not_rounded_to_half_precision():
    table = nn.Embedding(2000, 2).bfloat16()
    module = Wired(lambda m, x: m.table(x[:, 0].long()), table=table)
    rows = torch.tensor([[1001.0, 0.5], [1003.0, 0.5]])
    ((_, term),) = next(network_of(module, rows).gradients(rows, each_output))
    assert term.left.flatten().tolist() == [1001, 1003]


def test_a_half_precision_body_may_have_a_float32_head():
    body, head = perceptron(4, 5).bfloat16().requires_grad_(False), nn.Linear(5, 1, bias=False)
    module, rows = Wired(lambda m, x: m.head(m.body(x).float()), body=body, head=head), normal(7, 4)
    network = network_of(module, rows)
    found = formed(network, next(network.gradients(rows, each_output)), 7)
    torch.testing.assert_close(found, body(rows.bfloat16()).float(), rtol=0, atol=0.02)


def test_the_forward_runs_in_the_networks_own_dtype():
    seen = set()
    module = nn.Sequential(Wired(lambda m, x: seen.add(x.dtype) or x), perceptron(4, 5, 1))
    rows = normal(8, 4).double()
    next(network_of(module, rows).gradients(rows, each_output))
    assert seen == {torch.float32}


def assert_matches_autograd(module, rows):
    network = network_of(module, rows)
    found = [formed(network, terms, len(rows)) for terms in network.gradients(rows, each_output)]
    torch.testing.assert_close(torch.stack(found, 1), jacobian(module.eval(), rows).float())


def test_a_recurrent_subclass_runs_in_eval_mode():
    class Regularised(nn.GRU):
        def forward(self, x):
            return super().forward(self.drop(functional.dropout(x, 0.5, self.training)))[1][0]

    module = Regularised(3, 2, batch_first=True)
    module.drop = nn.Dropout()
    assert_matches_autograd(module, normal(7, 4, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_overwritten_argument_is_noticed_though_the_first_rows_are_blank():
    layer, rows = nn.Conv1d(2, 2, 2, padding="same", bias=False), normal(7, 2, 3)
    rows[:2] = 0
    assert_matches_autograd(Wired(lambda m, x: x.add_(m.layer(x)).sum(2), layer=layer), rows)
