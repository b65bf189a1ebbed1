"""Redraw every figure of the lecture."""

from experiments import common
from experiments.lecture import batch, digits, sequential

options = common.parser(__doc__, replicates=digits.REPLICATES).parse_args()
for script in (batch, sequential, digits):
    script.main(options)
