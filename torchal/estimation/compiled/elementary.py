"""Elementary functions on whole vectors, good to a few units in the last place.

The C library's take one number at a time, and would cost more than all the rest of a search.
"""

import math
from collections.abc import Sequence

from torchal.estimation.compiled.code import Operand, Vector

_ROUNDER = 1.5 * 2.0**52
"""Adding this rounds to a whole number, and leaves it in the lowest bits."""
_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10
_HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD


def at_least(x: Vector, low: Operand) -> Vector:
    """NaN stays NaN."""
    return (x < low).choose(low, x)


def at_most(x: Vector, high: Operand) -> Vector:
    return (x > high).choose(high, x)


def exp(x: Vector) -> Vector:
    excess, half, rest = _exponential(x)
    return (excess * half + half) * rest


def expm1(x: Vector) -> Vector:
    excess, half, rest = _exponential(x)
    return (x > 700.0).choose(exp(x), excess * (half * rest) + (half * rest - 1.0))


def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Vector) -> Vector:
    excess, half, rest = _exponential(-2.0 * abs(x))
    fall = excess * (half * rest) + (half * rest - 1.0)
    return (fall / (fall + 2.0)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    is_tiny = x < 1e-300
    bits = is_tiny.choose(x * 2.0**100, x).bits
    power = bits.bitwise("sub", _BITS_OF_ROOT_HALF).bitwise("ashr", 52)
    near_one = bits.bitwise("sub", power.bitwise("shl", 52)).bits
    twos = power.real - is_tiny.choose(100.0, 0.0)
    ratio = (near_one - 1.0) / (near_one + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in range(1, 22, 2)])
    found = twos * _LOG_2[0] + (twos * _LOG_2[1] + series)
    return (x > 0.0).choose(
        (x < math.inf).choose(found, x), x.equals(0.0).choose(-math.inf, math.nan)
    )


def log1p(x: Vector) -> Vector:
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + (abs(lost) < 1.0).choose(lost, 0.0)


def power(base: Vector, exponent: Operand) -> Vector:
    if not isinstance(exponent, Vector) and abs(exponent) <= 16 and (2 * exponent) % 1 == 0:
        return _small_power(base, exponent)
    exponent = base.code.constant(exponent)
    size = exp(exponent * log(abs(base)))
    is_whole, is_even = (e.intrinsic("trunc").equals(e) for e in (exponent, exponent * 0.5))
    unreal = ((base < 0.0) & (base > -math.inf)).choose(math.nan, size)
    signed = is_whole.choose(is_even.choose(size, size.intrinsic("copysign", base)), unreal)
    is_still = base.equals(1.0) | (base.equals(-1.0) & abs(exponent).equals(math.inf))
    return (exponent.equals(0.0) | is_still).choose(1.0, signed)


def sin(x: Vector, quarter_turns: int = 0) -> Vector:
    rounded = x * (2 / math.pi) + _ROUNDER
    rest, quadrant = x, rounded.bits.bitwise("add", quarter_turns)
    for part in _HALF_PI:
        rest = (rounded - _ROUNDER).intrinsic("fma", -part, rest)
    rest = at_most(at_least(rest, -1.0), 1.0)  # past 1e15 a phase means nothing, but is bounded
    cosine, sine = (
        _polynomial(-rest * rest, [1 / math.factorial(n) for n in range(first, 18, 2)])
        for first in (0, 1)
    )
    unsigned = quadrant.bitwise("and", 1).choose(cosine, rest * sine)
    return quadrant.bitwise("and", 2).choose(-unsigned, unsigned)


def cos(x: Vector) -> Vector:
    return sin(x, 1)


def erfcx(x: Vector) -> Vector:
    terms = [float(math.prod(range(1, 2 * n, 2))) for n in range(8)]
    far = _polynomial(-0.5 / (x * x), terms) / (x * math.sqrt(math.pi))
    return (x > 20.0).choose(far, exp(x * x) * x.by_lane("erfc"))


def log_ndtr(x: Vector) -> Vector:
    scaled = abs(x) * math.sqrt(0.5)
    log_tail = log(0.5 * erfcx(scaled)) - scaled * scaled
    return (x < 0.0).choose(log_tail, log1p(-exp(log_tail)))


def _exponential(x: Vector) -> tuple[Vector, Vector, Vector]:
    """exp(x) as (1 + excess) times two powers of 2, neither of which overflows."""
    x = at_most(at_least(x, -746.0), 710.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    twos = rounded - _ROUNDER
    rest = x - twos * _LOG_2[0] - twos * _LOG_2[1]
    excess = rest * _polynomial(rest, [1 / math.factorial(n) for n in range(1, 14)])
    both = rounded.bits.bitwise("add", 2 * 1023)
    half = both.bitwise("lshr", 1)
    first, second = (part.bitwise("shl", 52).bits for part in (half, both.bitwise("sub", half)))
    return excess, first, second


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant comes first. Even and odd powers are summed apart, to halve the wait."""
    sums = []
    for part in (coefficients[::2], coefficients[1::2]):
        total = x.code.constant(part[-1])
        for coefficient in reversed(part[:-1]):
            total = total * (x * x) + coefficient
        sums.append(total)
    return sums[1] * x + sums[0]


def _small_power(base: Vector, exponent: float) -> Vector:
    if exponent < 0:
        return 1.0 / _small_power(base, -exponent)
    if exponent in (0, 0.5, 1):
        return {0: base.code.constant(1.0), 0.5: base.intrinsic("sqrt"), 1: base}[exponent]
    if exponent % 2:
        part = exponent % 1 or 1
        return _small_power(base, exponent - part) * _small_power(base, part)
    return _small_power(base * base, exponent / 2)
