import pytest
import torch

from torchal.errors import DesignError
from torchal.study import Study
from torchal.study.setup.rule import Rule


@pytest.mark.parametrize(
    ("text", "truth", "has_values"),
    [
        ("(a + b <= 1)*(a > 0.25)", lambda a, b: (a + b <= 1) & (a > 0.25), True),
        ("(a*b < 0.25) + (b >= 1)*(a >= 1)", lambda a, b: (a * b < 0.25) | (a + b == 2), True),
        ("(a > 0) + (b > 0) <= 1", lambda a, b: a * b == 0, False),
        ("a*b == 0.25", lambda a, b: a * b == 0.25, False),
        ("a - b", lambda a, b: a > b, False),
    ],
)
def test_a_rules_values_agree_with_its_truth_even_on_its_limits(text, truth, has_values):
    rows = torch.cartesian_prod(*torch.arange(5.0, dtype=torch.float64).expand(2, 5) / 4)
    rule = Rule(text, ["a", "b"])
    constraint, equality = rule.on_ranges(["a", "b"])
    found = constraint(rows)
    assert (found.is_floating_point(), equality) == (has_values, None)
    assert (found <= 0 if has_values else found).all(1).equal(truth(*rows.T))
    assert rule.allows(rows).equal(truth(*rows.T))


@pytest.mark.parametrize("unit", [1e-12, 0.1, 1e9 / 7])
@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("a*b == 0", lambda a, b: a * b == 0),
        ("a + b <= {}", lambda a, b: a + b <= 3),
        ("a + b - {} > 0", lambda a, b: a + b > 3),
        ("(a + b == {}) + (a - b != 0)*(a == 0)", lambda a, b: (a + b == 3) | (a == 0) & (b > 0)),
    ],
)
def test_a_rule_reads_decimals_as_a_person_does_in_any_unit(text, truth, unit):
    whole = torch.cartesian_prod(*torch.arange(5.0, dtype=torch.float64).expand(2, 5))
    rule = Rule(text.format(f"{3 * unit:.15g}"), ["a", "b"])
    assert rule.allows(whole * unit).equal(truth(*whole.T))


def test_a_rule_that_nothing_obeys_is_named(tmp_path):
    with pytest.raises(DesignError, match=r"obeys \[round\] allowed"):
        Study.create(
            tmp_path / "none",
            model={"surface": "y ~ a + b"},
            settings=dict.fromkeys("ab", "0 to 1"),
            round={"allowed": "a + b >= 3"},
        ).suggest(4)


def test_an_equality_on_ranges_gives_short_numbers_that_meet_it(tmp_path):
    study = Study.create(
        tmp_path / "blend",
        model={"surface": "y ~ 0 + a + b + c + d"},
        settings=dict.fromkeys("abcd", "0 to 1"),
        round={"allowed": "(a + b + c + d == 1)*(a + 2*b <= 0.7)*(c < 0.61)"},
    )
    for run in study.suggest(8).runs:
        a, b, c, d = (round(1000 * each, 9) for each in run.settings.values())
        assert (a + b + c + d, a % 1, b % 1, c % 1) == (1000, 0, 0, 0)
        assert a + 2 * b <= 700
        assert c < 610


def test_a_million_combinations_of_levels_are_searched_and_not_listed(tmp_path):
    study = Study.create(
        tmp_path / "fine",
        model={"surface": "y ~ a*b"},
        settings=dict.fromkeys("ab", "1 to 1000 in steps of 1"),
    )
    settings = {tuple(run.settings.values()) for run in study.suggest(4).runs}
    assert settings == {(1, 1), (1, 1000), (1000, 1), (1000, 1000)}
    assert len(study._built[""].candidates) < 50_000
