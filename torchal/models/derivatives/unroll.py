"""Turn a function of a few numbers into a straight line of elementwise operations.

Under `vmap`, a small model spends its time in 1x3 matrix products and in loops over an innermost
axis of length 3. Unrolled, each scalar of the function becomes one long contiguous array, and
reshapes, indexing and products with 1 vanish. No compiler is needed.

The function runs once while a dispatch mode shadows each tensor with a tensor of register numbers.
An operation that only moves data is applied to those numbers; arithmetic emits instructions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchal.models.derivatives.torch_compat import CAST, UNCHECKED_VIEW, DispatchMode, out_of_place

aten = torch.ops.aten

MAX_SCALARS = 600
"""Past this many instructions, or entries in one tensor, matrix products are the faster way."""

_MOVES = {
    *(UNCHECKED_VIEW, "cat", "clone", "copy_", "flip", "repeat", "stack"),
    *("select_backward", "slice_backward"),
}
_FILLS = {
    "empty_like",
    "full_like",
    "ones_like",
    "zeros_like",
    "new_empty",
    "new_full",
    "new_ones",
    "new_zeros",
}
_REDUCTIONS = {
    "sum": aten.add.Tensor,
    "any": aten.logical_or.default,
    "all": aten.logical_and.default,
    "amax": aten.maximum.default,
}
# The same operations through torch's own bindings, which take half as long to call.
_BINDINGS: dict[Any, Callable[..., Tensor]] = {
    getattr(getattr(aten, name), overload): getattr(torch, name)
    for overload, names in {
        "Tensor": ("add", "sub", "mul", "div"),
        "default": ("neg", "reciprocal", "exp", "log", "sigmoid", "tanh", "nan_to_num"),
        "Tensor_Scalar": ("pow",),
        "self": ("where",),
    }.items()
    for name in names
}


class _Register(NamedTuple):
    number: int


class _Instruction(NamedTuple):
    operation: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Maps one array per input scalar to one per output scalar; the arrays broadcast together."""

    registers: list[Any]
    """Tensors, and after them the plain arguments of the steps."""
    steps: list[tuple[int, Callable[..., Tensor], list[int], set[int]]]
    """The register written, by what, from which registers, and those that are dead afterwards."""
    results: list[int]

    def __call__(self, scalars: Sequence[Tensor]) -> list[Tensor]:
        held = self.registers.copy()
        held[1 : len(scalars) + 1] = scalars
        read = held.__getitem__
        for target, operation, sources, dead in self.steps:
            held[target] = operation(*map(read, sources))
            for register in dead:
                held[register] = None
        return list(map(read, self.results))

    def at(self, theta: Tensor, x: Tensor) -> list[Tensor]:
        """For a module's parameters, (R, P), and rows, (R or 1, n, ...): arrays up to (R, n)."""
        columns = x.flatten(2).permute(2, 0, 1).contiguous().unbind()
        return self(theta.T.unsqueeze(2).unbind() + columns)


def unroll(
    function: Callable[..., Tensor],
    *examples: Tensor,
    differentiate: Callable[[Callable[..., Tensor]], Callable[..., Sequence[Tensor]]],
) -> tuple[Program, Program]:
    """Programs for the values of `function`, and for those followed by their derivatives.

    `differentiate(function)` returns the derivatives and the values, as `jacrev` does with
    `has_aux`. Inputs and results are flattened and joined in order.
    A function that is too large, or uses an operation that is neither elementwise, a sum, a
    product nor a move, raises NotImplementedError.
    """
    recorder = _Recorder(examples)

    def forward(*inputs: Tensor) -> Tensor:
        outputs = function(*inputs)
        recorder.is_differentiating = True
        return outputs

    with recorder:
        results = differentiate(forward)(*examples)
    slopes, values = (recorder.shadow(result).flatten().tolist() for result in results)
    return recorder.program(values), recorder.program(values + slopes)


def record(function: Callable[..., Tensor], *examples: Tensor, most: int) -> Program:
    """As `unroll`, for the values alone, in at `most` so many instructions."""
    recorder = _Recorder(examples, most)
    with recorder:
        results = function(*examples)
    return recorder.program(recorder.shadow(results).flatten().tolist())


class _Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[Tensor], most: int = MAX_SCALARS) -> None:
        super().__init__()
        self.most = most
        self.values: list[Tensor] = []  # a constant's value; for other registers, their dtype
        self.constants: dict[int, float] = {}
        self.instructions: dict[int, _Instruction] = {}
        self.known: dict[object, int] = {}
        self.shadows: dict[int, tuple[Tensor, Tensor]] = {}  # holding a tensor keeps its id unique
        self.is_differentiating = False
        """A value's 0 * NaN is NaN, but a derivative's 0 marks a path that is not there."""
        self.constant(inputs[0].new_zeros(()))  # register 0, which moves pad with
        for tensor in inputs:
            self.attach(tensor, [self.allocate(value) for value in self.scalars(tensor)])

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, options = operation.overloadpacket.__name__, kwargs or {}
        if name in _FILLS or not any(isinstance(item, Tensor | list) for item in args):
            return operation(*args, **options)
        shadows = [self.shadow(item) for item in args]
        result = operation(*args, **options)
        for tensor in _tensors([result]):
            self.require_small(tensor)
        if name in _MOVES or name in _REDUCTIONS:  # these convert first: True + True is 2 in a sum
            shadows = [self.cast(item, result.dtype) for item in shadows]
        if operation is aten.view.dtype:
            raise NotImplementedError("it reinterprets bits")
        if operation.is_view or name in _MOVES:
            moved = operation(*shadows, **options)
            pairs = (
                [(result, moved)] if isinstance(result, Tensor) else zip(result, moved, strict=True)
            )
            self.shadows.update((id(tensor), (tensor, shadow)) for tensor, shadow in pairs)
        elif name == "fill_" or (registers := self.compute(operation, shadows, options)) is None:
            if any(
                set(item.flatten().tolist()) - self.constants.keys() for item in _tensors(shadows)
            ):
                raise NotImplementedError(f"it uses {name}")
            if name.endswith("_"):
                shadows[0].copy_(self.attach(result.clone()))
        elif name.endswith("_"):
            shadows[0].copy_(self.cast(registers, result.dtype))
        else:
            self.attach(result, registers.flatten().tolist())
        return result

    def compute(self, operation: Any, args: list[Any], options: dict[str, Any]) -> Tensor | None:
        """The registers that hold the operation's result, if it is one that can be unrolled."""
        name = operation.overloadpacket.__name__
        if name in _REDUCTIONS:
            axes = [args[1]] if len(args) > 1 and isinstance(args[1], int) else args[1:] and args[1]
            axes = [axis % args[0].ndim for axis in axes or range(args[0].ndim)]
            return self.total(args[0], axes, _REDUCTIONS[name])
        if name in ("mm", "bmm", "addmm", "mv", "dot") and not options:
            left, right = args[-2:]
            if right.ndim > 1:
                left, right = left.unsqueeze(-2), right.mT.unsqueeze(-3)
            terms = self.elementwise(aten.mul.Tensor, [left, right], {})
            product = self.total(terms, [terms.ndim - 1])
            if name == "addmm":
                return self.elementwise(aten.add.Tensor, [product, args[0]], {})
            return product
        if name.endswith("_"):
            operation = out_of_place(operation)
        if torch.Tag.pointwise in operation.tags or operation is CAST:
            return self.elementwise(operation, args, options)
        return None

    def cast(self, item: Any, dtype: torch.dtype) -> Any:
        """Registers, or lists of them, that hold the same values as `dtype`."""
        if isinstance(item, list):
            return [self.cast(entry, dtype) for entry in item]
        if not isinstance(item, Tensor) or all(
            self.values[register].dtype == dtype for register in item.flatten().tolist()
        ):
            return item
        return self.elementwise(CAST, [item], {"dtype": dtype})

    def total(self, terms: Tensor, axes: list[int], join: Any = aten.add.Tensor) -> Tensor:
        terms = terms.movedim(axes, list(range(len(axes)))).flatten(0, max(len(axes) - 1, 0))
        return reduce(lambda *pair: self.elementwise(join, pair, {}), terms.unbind())

    def elementwise(self, operation: Any, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
        operands = torch.broadcast_tensors(*_tensors(args))
        supply = (map(_Register, operand.flatten().tolist()) for operand in operands)
        columns = [next(supply) if isinstance(item, Tensor) else repeat(item) for item in args]
        operation, settings = _BINDINGS.get(operation, operation), tuple(options.items())
        kinds = tuple(map(type, args))  # True, 1 and 1.0 are equal
        results, example = [], None
        for arguments in zip(*columns, strict=False):
            instruction = _Instruction(operation, arguments, settings)
            if (register := self.known.get((instruction, kinds))) is None:
                if all(a.number in self.constants for a in arguments if type(a) is _Register):
                    register = self.constant(self.evaluate(instruction))
                else:
                    example = self.evaluate(instruction) if example is None else example
                    register = self.emit(instruction, example)
                self.known[instruction, kinds] = register
            results.append(register)
        return torch.tensor(results, device="cpu").view(operands[0].shape)

    def evaluate(self, instruction: _Instruction) -> Tensor:
        operation, arguments, options = instruction
        values = [self.values[a.number] if type(a) is _Register else a for a in arguments]
        return operation(*values, **dict(options))

    def emit(self, instruction: _Instruction, example: Tensor) -> int:
        register = self.simplify(instruction)
        if register is None or self.values[register].dtype != example.dtype:
            register = self.allocate(example)
            self.instructions[register] = instruction
        return register

    def simplify(self, instruction: _Instruction) -> int | None:
        """The register that already holds a cast of x, x * 1, x + 0 or, in a derivative, x * 0."""
        operation, arguments, options = instruction
        if operation is CAST:
            return arguments[0].number
        if operation not in (torch.mul, torch.add) or options:
            return None
        for one, other in (arguments, arguments[::-1]):
            value = self.constants.get(one.number) if type(one) is _Register else one
            if value == (1 if operation is torch.mul else 0):
                return other.number
            if value == 0 and self.is_differentiating:
                return 0
        return None

    def shadow(self, item: Any) -> Any:
        """Tensors replaced by their registers. One that was not seen being made is a constant."""
        if isinstance(item, list):
            return [self.shadow(entry) for entry in item]
        if not isinstance(item, Tensor):
            return item
        return self.shadows[id(item)][1] if id(item) in self.shadows else self.attach(item)

    def attach(self, tensor: Tensor, registers: list[int] | None = None) -> Tensor:
        if registers is None:
            registers = [self.constant(value) for value in self.scalars(tensor)]
        # The same strides, so that every view of the tensor is also a view of its shadow.
        shadow = torch.empty_like(tensor, dtype=torch.long, device="cpu")
        shadow.copy_(torch.tensor(registers, dtype=torch.long, device="cpu").view(tensor.shape))
        self.shadows[id(tensor)] = (tensor, shadow)
        return shadow

    def require_small(self, tensor: Tensor) -> None:
        if tensor.numel() > self.most:
            raise NotImplementedError("it is too large")

    def scalars(self, tensor: Tensor) -> Sequence[Tensor]:
        self.require_small(tensor)
        return tensor.detach().flatten().clone().unbind()

    def constant(self, value: Tensor) -> int:
        key = (repr(value.item()), value.dtype)  # as text, which tells -0.0 from 0.0
        if key not in self.known:
            self.known[key] = self.allocate(value)
            self.constants[self.known[key]] = value.item()
        return self.known[key]

    def allocate(self, value: Tensor) -> int:
        if len(self.instructions) > self.most:
            raise NotImplementedError("it is too long")
        self.values.append(value)
        return len(self.values) - 1

    def program(self, results: list[int]) -> Program:
        """Only the instructions that the results need, freeing each array after its last use."""
        needed, steps, registers = set(results), [], list[Any](self.values)
        for target, (operation, arguments, options) in reversed(self.instructions.items()):
            if target in needed:
                sources = []
                for argument in arguments:
                    if type(argument) is _Register:
                        sources.append(argument.number)
                    else:
                        sources.append(len(registers))
                        registers.append(argument)
                call = partial(operation, **dict(options)) if options else operation
                steps.append((target, call, sources, set(sources) - needed))
                needed.update(sources)
        return Program(registers, steps[::-1], results)


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    nested = (item if isinstance(item, list) else [item] for item in args)
    return [item for items in nested for item in items if isinstance(item, Tensor)]
