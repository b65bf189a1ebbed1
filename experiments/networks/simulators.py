"""Functions for a network to learn, each in its natural units and with its inputs' ranges.

The defaults were chosen on `STANDARD`, the usual tests of surrogate models, and on `APPLIED`.
`HELD_OUT` were written down before the last tuning, and no setting was chosen by their scores.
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


def rocket(*x: ndarray) -> ndarray:
    """The metres climbed by burnout, straight up and in a vacuum."""
    dry, fuel, exhaust, seconds = x
    return exhaust * seconds * (1 - dry / fuel * log(1 + fuel / dry)) - GRAVITY * seconds**2 / 2


def pipe(*x: ndarray) -> ndarray:
    """The pascals that turbulent water loses along a pipe, with Haaland's friction factor."""
    flow, diameter, length, roughness, viscosity = x
    speed = 4 * flow / (pi * diameter**2)
    reynolds = 1000 * speed * diameter / viscosity
    friction = (1.8 * np.log10((roughness / diameter / 3.7) ** 1.11 + 6.9 / reynolds)) ** -2
    return friction * length / diameter * 500 * speed**2


def titration(*x: ndarray) -> ndarray:
    """The pH of 25 ml of a weak acid after some strong base, by bisection of the charge balance."""
    acid, base, millilitres, pka = x
    acid, base = 25 * acid / (25 + millilitres), millilitres * base / (25 + millilitres)
    ph = np.full_like(acid, 7.0)
    for halving in range(40):
        charge = base + 10**-ph - 10 ** (ph - 14) - acid / (1 + 10 ** (pka - ph))
        ph = ph + 3.5 / 2**halving * np.sign(charge)
    return ph


def real_gas(*x: ndarray) -> ndarray:
    """Redlich and Kwong's pressure, in pascals."""
    kelvins, volume, critical_kelvins, critical_pascals = x
    size = 0.08664 * GAS_CONSTANT * critical_kelvins / critical_pascals
    attraction = 0.42748 * GAS_CONSTANT**2 * critical_kelvins**2.5 / critical_pascals
    pull = attraction / (sqrt(kelvins) * volume * (volume + size))
    return GAS_CONSTANT * kelvins / (volume - size) - pull


def credit_spread(*x: ndarray) -> ndarray:
    """Merton's yield of a firm's debt above the safe rate, in basis points."""
    assets, debt, years, rate, _ = x
    return 1e4 * (log(debt / (assets - call_option(*x))) / years - rate)


def mortgage(*x: ndarray) -> ndarray:
    """What is still owed after some years of level monthly payments."""
    principal, rate, term, years = x
    growth = (1 + rate / 12) ** 12
    return principal * (growth**term - growth**years) / (growth**term - 1)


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
APPLIED = {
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
HELD_OUT = {
    "rocket": Simulator(rocket, [(200, 1000), (1000, 5000), (2000, 3200), (20, 120)]),
    "pipe": Simulator(pipe, [(0.005, 0.03), (0.08, 0.16), (50, 500), (1e-6, 5e-4), (4e-4, 1.5e-3)]),
    "titration": Simulator(titration, [(0.05, 0.15), (0.05, 0.15), (0, 40), (3, 7)]),
    "real gas": Simulator(real_gas, [(320, 700), (2e-4, 2e-3), (120, 310), (3e6, 7.5e6)]),
    "credit spread": Simulator(credit_spread, [(1e8, 2e8), (5e7, 1e8), (1, 10), (0, 0.06),
                                               (0.15, 0.5)]),
    "mortgage": Simulator(mortgage, [(1e5, 8e5), (0.01, 0.09), (15, 30), (0, 15)]),
}
# fmt: on
ROBOT_ARM = Simulator(robot_arm, [(-2, 2), (0.5, 3.1)])
