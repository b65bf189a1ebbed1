"""LLVM assembly, written by doing arithmetic on vectors of `LANES` numbers.

Only numbers and names from these files are ever written, so no user's text reaches the source.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

LANES = 8
"""One AVX-512 register. LLVM splits a vector where registers are narrower."""

REAL, WHOLE, MASK = (f"<{LANES} x {kind}>" for kind in ("double", "i64", "i1"))

Operand: TypeAlias = "Vector | float"


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self._lines, self._declarations = ["start:"], dict[str, None]()
        self._known: dict[str, str] = {}

    def source(self, name: str, parameters: str) -> str:
        head = f"define void @{name}({parameters}) #0 {{"
        tail = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*self._declarations, head, *self._lines, "ret void", "}", tail])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def get(self, instruction: str) -> str:
        """The name of its result."""
        self.do(f"{(name := f'%v{len(self._lines)}')} = {instruction}")
        return name

    def compute(self, kind: str, instruction: str) -> "Vector":
        """As `get`, for arithmetic, which is written once however often it is asked for."""
        if instruction not in self._known:
            self._known[instruction] = self.get(instruction)
        return Vector(self, kind, self._known[instruction])

    def call(self, function: str, result: str, *arguments: tuple[str, str]) -> str:
        """The instruction that calls an outside function with these types and values."""
        kinds = ", ".join(kind for kind, _ in arguments)
        self._declarations[f"declare {result} @{function}({kinds})"] = None
        return f"call {result} @{function}({', '.join(map(' '.join, arguments))})"

    def at(self, pointer: str, index: str | int, kind: str = "double") -> str:
        return self.get(f"getelementptr {kind}, ptr {pointer}, i64 {index}")

    def read(self, kind: str, pointer: str, index: str | int = 0) -> str:
        return self.get(f"load {kind}, ptr {self.at(pointer, index, kind)}, align 8")

    def load(self, pointer: str, index: str | int = 0) -> "Vector":
        return Vector(self, REAL, self.read(REAL, pointer, index))

    def store(self, vector: "Vector", pointer: str, index: str | int = 0) -> None:
        self.do(f"store {vector.real}, ptr {self.at(pointer, index, REAL)}, align 8")

    def spread(self, scalar: str, kind: str = REAL) -> "Vector":
        one = self.get(f"insertelement {kind} poison, {_element(kind)} {scalar}, i32 0")
        copies = f"shufflevector {kind} {one}, {kind} poison, <{LANES} x i32> zeroinitializer"
        return self.compute(kind, copies)

    def constant(self, value: Operand, kind: str = REAL) -> "Vector":
        if isinstance(value, Vector):
            return value
        number = f"0x{struct.pack('>d', value).hex()}" if kind == REAL else int(value)
        return Vector(self, kind, f"splat ({_element(kind)} {number})")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label, known = f"if{len(self._lines)}", dict(self._known)
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")
        self._known = known

    @contextmanager
    def loop(self, stop: str | int, step: int = 1) -> Iterator[str]:
        """`for index in range(0, stop, step)`."""
        label, known = f"for{len(self._lines)}", dict(self._known)
        self.do(f"br label %{label}.first\n{label}.first:\nbr label %{label}\n{label}:")
        index = self.get(f"phi i64 [0, %{label}.first], [%{label}.next, %{label}.again]")
        within = self.get(f"icmp slt i64 {index}, {stop}")
        self.do(f"br i1 {within}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield index
        self.do(f"br label %{label}.again\n{label}.again:")
        self.do(f"%{label}.next = add i64 {index}, {step}\nbr label %{label}\n{label}.end:")
        self._known = known


def _element(kind: str) -> str:
    return kind.removesuffix(">").rpartition(" ")[2]


@dataclass(frozen=True, eq=False)
class Vector:
    code: Code
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def real(self) -> "Vector":
        if self.kind == REAL:
            return self
        return self._cast("uitofp" if self.kind == MASK else "sitofp", REAL)

    @property
    def mask(self) -> "Vector":
        return self if self.kind == MASK else self.compare("une", 0.0)

    @property
    def bits(self) -> "Vector":
        """A real's bits as a whole number, or the other way round."""
        return self._cast("bitcast", WHOLE if self.kind == REAL else REAL)

    def arithmetic(self, operation: str, other: Operand, swapped: bool = False) -> "Vector":
        first, second = (self.real, self._real(other))[:: -1 if swapped else 1]
        # A product and a sum may be fused. Nothing else that changes a result is allowed.
        return self.code.compute(REAL, f"{operation} contract {first}, {second.name}")

    def bitwise(self, operation: str, other: Operand) -> "Vector":
        """On masks or whole numbers."""
        second = self.code.constant(other, self.kind)
        return self.code.compute(self.kind, f"{operation} {self}, {second.name}")

    def compare(self, relation: str, other: Operand) -> "Vector":
        return self.code.compute(MASK, f"fcmp {relation} {self.real}, {self._real(other).name}")

    def choose(self, yes: Operand, no: Operand) -> "Vector":
        first, second = self.code.constant(yes), self.code.constant(no)
        if first.kind != second.kind:
            first, second = first.real, second.real
        return self.code.compute(first.kind, f"select {self.mask}, {first}, {second}")

    def intrinsic(self, name: str, *others: Operand) -> "Vector":
        operands = [(REAL, self._real(operand).name) for operand in (self, *others)]
        return self.code.compute(REAL, self.code.call(f"llvm.{name}.v{LANES}f64", REAL, *operands))

    def by_lane(self, function: str, *others: Operand) -> "Vector":
        """A function of the C library, which takes one number at a time."""
        code, result = self.code, "poison"
        operands = [self._real(operand) for operand in (self, *others)]
        for lane in range(LANES):
            scalars = [("double", code.get(f"extractelement {v}, i32 {lane}")) for v in operands]
            scalar = code.get(code.call(function, "double", *scalars))
            result = code.get(f"insertelement {REAL} {result}, double {scalar}, i32 {lane}")
        return Vector(code, REAL, result)

    def anywhere(self) -> str:
        return self.code.get(
            self.code.call(f"llvm.vector.reduce.or.v{LANES}i1", "i1", (MASK, self.name))
        )

    def total(self) -> str:
        name = f"llvm.vector.reduce.fadd.v{LANES}f64"
        call = self.code.call(name, "double", ("double", "-0.0"), (REAL, self.name))
        return self.code.get(call.replace("call", "call reassoc", 1))

    def __add__(self, other: Operand) -> "Vector":
        return self.arithmetic("fadd", other)

    def __sub__(self, other: Operand) -> "Vector":
        return self.arithmetic("fsub", other)

    def __mul__(self, other: Operand) -> "Vector":
        return self.arithmetic("fmul", other)

    def __truediv__(self, other: Operand) -> "Vector":
        return self.arithmetic("fdiv", other)

    def __rsub__(self, other: float) -> "Vector":
        return self.arithmetic("fsub", other, swapped=True)

    def __rtruediv__(self, other: float) -> "Vector":
        return self.arithmetic("fdiv", other, swapped=True)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Vector":
        return self.code.compute(REAL, f"fneg {self.real}")

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs")

    def __lt__(self, other: Operand) -> "Vector":
        return self.compare("olt", other)

    def __gt__(self, other: Operand) -> "Vector":
        return self.compare("ogt", other)

    def equals(self, other: Operand) -> "Vector":
        return self.compare("oeq", other)

    def __and__(self, other: "Vector") -> "Vector":
        return self.mask.bitwise("and", other.mask)

    def __or__(self, other: "Vector") -> "Vector":
        return self.mask.bitwise("or", other.mask)

    def __invert__(self) -> "Vector":
        return self.mask.bitwise("xor", True)

    def _real(self, operand: Operand) -> "Vector":
        return self.code.constant(operand).real

    def _cast(self, operation: str, kind: str) -> "Vector":
        return self.code.compute(kind, f"{operation} {self} to {kind}")
