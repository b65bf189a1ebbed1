"""Redraw every figure of the paper, each at its own size unless --replicates is given."""

from experiments.paper import budget_size, flags, perceptron_risk, pilot_size, regression_curve

SCRIPTS = {"perceptron": (regression_curve, perceptron_risk), "cubic": (pilot_size, budget_size)}

parser = flags.parser(__doc__, perceptron=True)
parser.add_argument("--example", choices=SCRIPTS, help="draw only this one's figures")
options = parser.parse_args()
example = vars(options).pop("example")
if options.hidden and example == "cubic":
    parser.error("the cubic has no hidden units; leave out --hidden or --example.")
if options.hidden:
    example = "perceptron"
for name in [example] if example else SCRIPTS:
    for script in SCRIPTS[name]:
        script.main(options)
