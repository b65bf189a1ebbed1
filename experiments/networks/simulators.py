"""Functions for a network to learn, each in its natural units and with its inputs' ranges.

`STANDARD` are the usual tests of surrogate models, and the defaults were chosen on them. `HELD_OUT`
were written down before that, and no setting was chosen by its score on them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import cos, exp, log, ndarray, pi, sin, sqrt
from scipy.special import ndtr

GRAVITY, GAS_CONSTANT = 9.81, 8.314


class Simulator(NamedTuple):
    function: Callable[..., ndarray]
    """Takes one array for each input."""
    ranges: list[tuple[float, float]]

    def __call__(self, x: ndarray) -> ndarray:
        return self.function(*np.asarray(x).T)


def borehole(*x: ndarray) -> ndarray:
    """The flow of water between two aquifers, in cubic metres a year."""
    radius, reach, upper, upper_head, lower, lower_head, length, conductivity = x
    spread = log(reach / radius)
    resistance = 1 + upper / lower + 2 * length * upper / (spread * radius**2 * conductivity)
    return 2 * pi * upper * (upper_head - lower_head) / (spread * resistance)


def friedman(*x: ndarray) -> ndarray:
    """Any inputs after the fifth have no effect."""
    return 10 * sin(pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]


def otl_circuit(*x: ndarray) -> ndarray:
    """The midpoint voltage of a push-pull amplifier with no output transformer."""
    base_1, base_2, feedback, collector_1, collector_2, gain = x
    load = gain * (collector_2 + 9)
    bias = 12 * base_2 / (base_1 + base_2) + 0.74
    return (bias * load + feedback * (11.35 + 0.74 * load / collector_1)) / (load + feedback)


def piston(*x: ndarray) -> ndarray:
    """The seconds that one cycle takes."""
    mass, area, volume, spring, pressure, ambient, filling = x
    force = pressure * area + 2 * GRAVITY * mass - spring * volume / area
    energy = pressure * volume * ambient / filling
    swept = area / (2 * spring) * (sqrt(force**2 + 4 * spring * energy) - force)
    return 2 * pi * sqrt(mass / (spring + area**2 * energy / swept**2))


def ishigami(*x: ndarray) -> ndarray:
    return sin(x[0]) * (1 + 0.1 * x[2] ** 4) + 7 * sin(x[1]) ** 2


def hartmann(*x: ndarray) -> ndarray:
    sharpness = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    offsets = np.stack(x, 1)[:, None] - np.array(centres) / 1e4
    return -exp(-(offsets**2 * sharpness).sum(2)) @ np.array([1, 1.2, 3, 3.2])


def branin(*x: ndarray) -> ndarray:
    valley = x[1] - 5.1 * (x[0] / (2 * pi)) ** 2 + 5 * x[0] / pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * pi)) * cos(x[0]) + 10


def robot_arm(*angles: ndarray) -> ndarray:
    """The two coordinates of the hand."""
    hand = 2 * exp(1j * angles[0]) + 1.3 * exp(1j * (angles[0] + angles[1]))
    return np.stack([hand.real, hand.imag], 1)


def projectile(*x: ndarray) -> ndarray:
    """The metres that a ball flies against quadratic drag, by the midpoint rule."""
    speed, degrees, mass, diameter, density = x
    drag = 0.47 * density * pi * diameter**2 / (8 * mass)
    velocity = speed * exp(1j * np.radians(degrees))
    step = 2 * velocity.imag / GRAVITY / 200  # a flight in a vacuum lasts longer
    place, landing = 0 * velocity, np.full_like(speed, np.nan)
    for _ in range(201):
        halfway = velocity - step / 2 * (drag * abs(velocity) * velocity + 1j * GRAVITY)
        velocity = velocity - step * (drag * abs(halfway) * halfway + 1j * GRAVITY)
        place = place + step * halfway
        crossing = place.real - place.imag * halfway.real / halfway.imag
        landing = np.where(np.isnan(landing) & (place.imag < 0), crossing, landing)
    return landing


def cooling_fin(*x: ndarray) -> ndarray:
    """The watts that a pin fin with an insulated tip gives off."""
    length, diameter, conductivity, convection, base, air = x
    decay = sqrt(4 * convection / (conductivity * diameter))
    return conductivity * pi * diameter**2 / 4 * decay * (base - air) * np.tanh(decay * length)


def batch_yield(*x: ndarray) -> ndarray:
    """Moles a cubic metre of B, in the reactions A -> B -> C with Arrhenius rates."""
    kelvins, seconds, first_energy, second_energy, charge = x
    first = 4e6 * exp(-first_energy / (GAS_CONSTANT * kelvins))
    second = 6e8 * exp(-second_energy / (GAS_CONSTANT * kelvins))
    return charge * first * (exp(-first * seconds) - exp(-second * seconds)) / (second - first)


def catalysis(*x: ndarray) -> ndarray:
    """A Langmuir-Hinshelwood rate, from three partial pressures in pascals."""
    first, second, product, kelvins = x
    warming = (1 / 500 - 1 / kelvins) / GAS_CONSTANT
    a, b = 3e-5 * first * exp(-3e4 * warming), 1e-5 * second * exp(-2e4 * warming)
    poison = 4e-5 * product * exp(-4e4 * warming)
    return 2e-3 * exp(6e4 * warming) * a * b / (1 + a + b + poison) ** 2


def call_option(*x: ndarray) -> ndarray:
    """Black and Scholes's price."""
    spot, strike, years, rate, volatility = x
    spread = volatility * sqrt(years)
    upper = (log(spot / strike) + rate * years) / spread + spread / 2
    return spot * ndtr(upper) - strike * exp(-rate * years) * ndtr(upper - spread)


def bond(*x: ndarray) -> ndarray:
    """Vasicek's price for a promise of 1,000."""
    years, rate, mean, reversion, volatility = x
    duration = (1 - exp(-reversion * years)) / reversion
    drift = (mean - volatility**2 / (2 * reversion**2)) * (duration - years)
    return 1000 * exp(drift - (volatility * duration) ** 2 / (4 * reversion) - duration * rate)


# fmt: off
STANDARD = {
    "borehole": Simulator(borehole, [(0.05, 0.15), (100, 5e4), (63070, 115600), (990, 1110),
                                     (63.1, 116), (700, 820), (1120, 1680), (9855, 12045)]),
    "Friedman": Simulator(friedman, [(0, 1)] * 5),
    "Friedman, 10 inputs": Simulator(friedman, [(0, 1)] * 10),
    "OTL circuit": Simulator(otl_circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2),
                                           (50, 300)]),
    "piston": Simulator(piston, [(30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000),
                                 (9e4, 11e4), (290, 296), (340, 360)]),
    "Ishigami": Simulator(ishigami, [(-pi, pi)] * 3),
    "Hartmann": Simulator(hartmann, [(0, 1)] * 6),
    "Branin": Simulator(branin, [(-5, 10), (0, 15)]),
}
HELD_OUT = {
    "projectile": Simulator(projectile, [(10, 80), (10, 80), (0.05, 0.6), (0.04, 0.12),
                                         (0.9, 1.3)]),
    "cooling fin": Simulator(cooling_fin, [(2e-3, 5e-2), (2e-4, 2e-3), (15, 400), (10, 200),
                                           (320, 400), (280, 305)]),
    "batch yield": Simulator(batch_yield, [(310, 370), (60, 3600), (5.8e4, 6.2e4), (7.8e4, 8.2e4),
                                           (500, 1500)]),
    "catalysis": Simulator(catalysis, [(5e3, 2e5), (5e3, 2e5), (0, 5e4), (450, 550)]),
    "call option": Simulator(call_option, [(60, 140), (80, 120), (0.05, 2), (0, 0.08), (0.1, 0.6)]),
    "bond": Simulator(bond, [(0.5, 30), (0, 0.1), (0.01, 0.08), (0.1, 1), (0.005, 0.03)]),
}
# fmt: on
ROBOT_ARM = Simulator(robot_arm, [(-2, 2), (0.5, 3.1)])
