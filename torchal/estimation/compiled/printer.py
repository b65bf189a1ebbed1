"""A recorded program as vector arithmetic: torch's elementwise operations, one by one."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchal.estimation.compiled import elementary
from torchal.estimation.compiled.code import Code, Vector
from torchal.estimation.compiled.elementary import (
    at_least,
    at_most,
    exp,
    expm1,
    log,
    log1p,
    sigmoid,
)
from torchal.models.derivatives.unroll import Program

C_FUNCTIONS = ("acos", "asin", "atan", "atan2", "erf", "erfc", "lgamma")


def printed(code: Code, program: Program, inputs: Sequence[Vector]) -> list[Vector]:
    """The program's results. NotImplementedError means that it uses something else."""
    held: list[Any] = [r.item() if isinstance(r, Tensor) else r for r in program.registers]
    for register, vector in enumerate(inputs, 1):
        held[register] = _as(vector, program.registers[register].dtype)
    for target, call, sources, _ in program.steps:
        options = call.keywords if isinstance(call, partial) else {}
        name = getattr(call, "func", call).__name__.partition(".")[0]
        if name not in _OPERATIONS:
            raise NotImplementedError(f"it uses {name}")
        if name.startswith("bitwise") and program.registers[target].dtype != torch.bool:
            raise NotImplementedError("it uses the bits of whole numbers")
        # The tracer works out what has no variable, so any operand but a setting can be a vector.
        first, *rest = (held[source] for source in sources)
        if name not in _TAKE_SETTINGS:
            rest = [None if operand is None else code.constant(operand) for operand in rest]
        result = _OPERATIONS[name](code.constant(first), *rest, **options)
        held[target] = _as(result, program.registers[target].dtype)
    return [code.constant(held[register]) for register in program.results]


def _as(vector: Vector, dtype: torch.dtype) -> Vector:
    if dtype == torch.bool:
        return vector.mask
    if dtype == torch.float64:
        return vector.real
    if dtype == torch.long:
        return vector.intrinsic("trunc")
    raise NotImplementedError(f"it computes in {dtype}")


def _times(x: Vector, factor: float) -> Vector:
    return x if factor == 1 else -x if factor == -1 else x * factor


def _is_nan(x: Vector) -> Vector:
    return x.compare("uno", 0.0)


def _maximum(a: Vector, b: Vector) -> Vector:
    return _is_nan(b).choose(b, at_least(a, b))


def _minimum(a: Vector, b: Vector) -> Vector:
    return _is_nan(b).choose(b, at_most(a, b))


def _clamp(x: Vector, min: Vector | None = None, max: Vector | None = None) -> Vector:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _divide(a: Vector, b: Vector, rounding_mode: str | None = None) -> Vector:
    if rounding_mode is not None:
        raise NotImplementedError("it rounds a quotient")
    return a / b


def _nan_to_num(
    x: Vector, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Vector:
    for end, stand_in in ((math.inf, posinf), (-math.inf, neginf)):
        if stand_in != end:
            largest = math.copysign(sys.float_info.max, end)
            x = x.equals(end).choose(largest if stand_in is None else stand_in, x)
    return _is_nan(x).choose(nan or 0.0, x)


def _sign(x: Vector) -> Vector:
    return (x > 0.0) - (x < 0.0)


def _softplus(x: Vector, beta: float = 1, threshold: float = 20) -> Vector:
    return (x * beta > threshold).choose(x, log1p(exp(x * beta)) / beta)


def _elu(x: Vector, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Vector:
    return (x > 0.0).choose(x, expm1(x * input_scale) * alpha) * scale


def _hyperbolic(x: Vector, is_odd: bool) -> Vector:
    rise, fall = expm1(x), expm1(-x)
    return 0.5 * (rise - fall) if is_odd else 1.0 + 0.5 * (rise + fall)


def _method(method: Callable[..., Vector], name: str) -> Callable[..., Vector]:
    return lambda x, *others: method(x, name, *others)


_TAKE_SETTINGS: dict[str, Callable[..., Vector]] = {
    "pow": elementary.power,
    "nan_to_num": _nan_to_num,
    "softplus": _softplus,
    "elu": _elu,
}
"""Their plain numbers stay numbers."""

_RELATIONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc"}

_OPERATIONS: dict[str, Callable[..., Vector]] = {
    **_TAKE_SETTINGS,
    **{name: _method(Vector.compare, relation) for name, relation in _RELATIONS.items()},
    **{name: _method(Vector.intrinsic, llvm) for name, llvm in _INTRINSICS.items()},
    **{name: _method(Vector.by_lane, name) for name in C_FUNCTIONS},
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "sigmoid")},
    **{name: getattr(elementary, name) for name in ("sin", "cos", "tanh")},
    **{f"{kind}_and": operator.and_ for kind in ("logical", "bitwise")},
    **{f"{kind}_or": operator.or_ for kind in ("logical", "bitwise")},
    **{f"{kind}_not": operator.invert for kind in ("logical", "bitwise")},
    "_to_copy": lambda x, **_: x,
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _times(a, alpha),
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "addcmul": lambda a, b, c, value=1: a + _times(b, value) * c,
    "addcdiv": lambda a, b, c, value=1: a + _times(b, value) / c,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    "sign": _sign,
    "sgn": _sign,
    "isnan": _is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "where": Vector.choose,
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": _method(Vector.intrinsic, "maxnum"),
    "fmin": _method(Vector.intrinsic, "minnum"),
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "tan": lambda x: elementary.sin(x) / elementary.cos(x),
    "sinh": partial(_hyperbolic, is_odd=True),
    "cosh": partial(_hyperbolic, is_odd=False),
    "special_erfcx": elementary.erfcx,
    "special_log_ndtr": elementary.log_ndtr,
    "relu": lambda x: at_least(x, 0.0),
    "leaky_relu": lambda x, slope=0.01: (x > 0.0).choose(x, x * slope),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid_backward": lambda grad, y: grad * ((1.0 - y) * y),
    "tanh_backward": lambda grad, y: grad * (1.0 - y * y),
    "threshold_backward": lambda grad, x, edge: x.compare("ole", edge).choose(0.0, grad),
}
