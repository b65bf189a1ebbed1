"""Redraw every figure of the paper, each at its own size unless --replicates is given."""

from argparse import Namespace

from experiments import sweep
from experiments.paper import budget_size, perceptron_risk, pilot_size, regression_curve

options = sweep.parser(__doc__, replicates=None).parse_args()
regression_curve.main(options)
for script in (pilot_size, budget_size, perceptron_risk):
    script.main(
        Namespace(**vars(options) | {"replicates": options.replicates or script.REPLICATES})
    )
