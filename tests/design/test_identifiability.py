"""A design is right or is refused, wherever its inputs lie and whatever hides a parameter."""

import numpy as np
import pytest

import torchal as tal
from torchal.errors import InestimableError, OffsetError

QUADRATIC = tal.Model(tal.Polynomial(2), tal.Gaussian(1.0))
UNIX = 1.7e9


@pytest.mark.parametrize(("low", "span"), [(273, 50), (1990, 30), (-1e6, 600), (UNIX, 86_400)])
@pytest.mark.parametrize(("criterion", "middle"), [(tal.DOptimal(), 1 / 3), (tal.IOptimal(), 0.5)])
def test_a_quadratics_design_moves_with_its_inputs(low, span, criterion, middle):
    design = tal.optimal_design(QUADRATIC, tal.Box(low, low + span), criterion)
    np.testing.assert_allclose((design.points[:, 0] - low) / span, [0, 0.5, 1], atol=5e-3)
    assert design.weights[1].item() == pytest.approx(middle, abs=1e-3)


@pytest.mark.parametrize("criterion", [tal.DOptimal(), tal.AOptimal(), tal.IOptimal()], ids=repr)
@pytest.mark.parametrize(
    ("module", "space"),
    [
        (tal.Polynomial(2), tal.Box(UNIX, UNIX + 600)),
        (tal.Polynomial(2), tal.Bins(-UNIX, -UNIX + 1, 10)),
        (tal.Polynomial(6), tal.Points(np.arange(2000, 2021))),
        (tal.ResponseSurface(["a", "time"]), tal.Box([0, UNIX], [1, UNIX + 60])),
        (tal.ExponentialDecay(rate=0.5), tal.Box(1990, 2020)),
    ],
)
def test_inputs_that_lose_a_parameter_to_rounding_are_refused(module, space, criterion):
    with pytest.raises(OffsetError, match="Subtract a constant"):
        tal.optimal_design(tal.Model(module, tal.Gaussian(1.0)), space, criterion)


def test_a_true_redundancy_is_still_projected_out_far_from_0():
    model = tal.Model(tal.Formula("a + b + c*x", {"a": 1, "b": 1, "c": 1}), tal.Gaussian(1.0))
    design = tal.optimal_design(model, tal.Box(1990, 2020))
    assert (design.points.flatten().tolist(), design.redundant) == ([1990, 2020], ["a", "b"])


def test_earlier_times_use_up_only_their_own_candidates():
    line, times = tal.Model(tal.Polynomial(1), tal.Gaussian(1.0)), UNIX + np.arange(10.0)
    plan = tal.exact_design(line, tal.Points(times), n=2, given=times[[0, 9]], repeats=False)
    assert plan.indices.tolist() == [1, 8]


def test_what_a_constraint_hides_is_not_called_redundant():
    model = tal.Model(tal.ResponseSurface("0 + a + b + c"), tal.Gaussian(1.0))
    with pytest.raises(InestimableError, match="leaves c undetermined"):
        tal.exact_design(model, tal.Simplex(3, constraint=lambda x: x[:, 2] == 0), n=6)


def test_a_mixture_with_one_additive_or_the_other_gets_a_regular_plan():
    def rule(x):
        enough = (x[:, 0] + x[:, 1] >= 0.15) & (x[:, 4] + x[:, 5] >= 0.02)
        return enough & ~((x[:, 4] > 0) & (x[:, 5] > 0))

    low, high = [0, 0, 0.15, 0.05, 0, 0], [0.55, 0.55, 0.55, 0.4, 0.05, 0.05]
    model = tal.Model(tal.ResponseSurface("0 + a + b + c + d + p + q"), tal.Gaussian(1.0))
    plan = tal.exact_design(model, tal.Simplex(6, low, high, constraint=rule), n=6, effort=0.2)
    assert rule(plan.points).all()
    assert np.linalg.matrix_rank(plan.points) == 6
