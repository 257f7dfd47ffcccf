"""Values in generated code: scalars and vectors with Python's operators.

Every operation is one IEEE or two's-complement operation, so nothing is widened, reordered or
contracted behind the author's back. A Python number takes the type of the other operand, and a
scalar is broadcast when it meets a vector.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from llvmlite import ir

if TYPE_CHECKING:
    from npusim.kernels.isa.portable import Isa


class Kind(NamedTuple):
    """An element type. `F16` and `BF16` are for storage only: convert them with `to`."""

    name: str
    bits: int
    signed: bool = True

    @property
    def is_float(self) -> bool:
        return self.name in ("f32", "f64")

    def llvm(self, lanes: int = 1) -> Any:
        element = {"f32": ir.FloatType(), "f64": ir.DoubleType()}.get(self.name) or ir.IntType(self.bits)
        return element if lanes == 1 else ir.VectorType(element, lanes)


F64, F32, F16, BF16 = Kind("f64", 64), Kind("f32", 32), Kind("f16", 16), Kind("bf16", 16)
I8, I16, I32, I64 = (Kind(f"i{bits}", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Kind(f"u{bits}", bits, signed=False) for bits in (8, 16, 32, 64))
MASK = Kind("mask", 1, signed=False)  # the result of a comparison
FLOATS = (F32, F16, BF16)  # the kinds that tensors are stored in
KINDS = {kind.name: kind for kind in (F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64)}


class Code:
    """The place where instructions are being emitted."""

    def __init__(self, builder: Any, isa: Isa) -> None:
        self.builder = builder
        self.isa = isa

    def const(self, value: float, kind: Kind, lanes: int = 1) -> Val:
        element = ir.Constant(kind.llvm(), float(value) if kind.is_float else int(value))
        return Val(self, element if lanes == 1 else ir.Constant(kind.llvm(lanes), [element] * lanes), kind)

    def vector(self, values: Iterable[float], kind: Kind) -> Val:
        elements = [self.const(value, kind).ir for value in values]
        return Val(self, ir.Constant(kind.llvm(len(elements)), elements), kind)

    def index(self, value: Val | int) -> Val:
        """`value` as a 64-bit integer."""
        return value.to(I64) if isinstance(value, Val) else self.const(value, I64)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic on raw llvmlite values."""
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


class Val:
    """A scalar or a vector. Comparisons give masks, which have `select`, `&`, `|` and `~`."""

    def __init__(self, code: Code, value: Any, kind: Kind) -> None:
        self.code = code
        self._ir = value
        self.kind = kind
        self.lanes: int = getattr(value.type, "count", 1)

    @property
    def ir(self) -> Any:
        return self._ir

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in the name of an intrinsic."""
        element = f"{'f' if self.kind.is_float else 'i'}{self.kind.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use `when` or `select`")

    def like(self, other: Operand) -> Val:
        """`other` with this value's kind and lanes."""
        if not isinstance(other, Val):
            return self.code.const(other, self.kind, self.lanes)
        if other.kind != self.kind:
            raise TypeError(f"cannot combine {self.kind.name} with {other.kind.name}")
        return other.splat(self.lanes)

    def _align(self, *others: Operand) -> list[Val]:
        wide = self.splat(max(value.lanes for value in (self, *others) if isinstance(value, Val)))
        return [wide, *map(wide.like, others)]

    def _binary(self, other: Operand, real: str, signed: str, unsigned: str = "") -> Val:
        name = real if self.kind.is_float else signed if self.kind.signed else unsigned or signed
        left, right = self._align(other)
        return Val(self.code, getattr(self.code.builder, name)(left.ir, right.ir), self.kind)

    def _compare(self, relation: str, other: Operand) -> Val:
        builder = self.code.builder
        if self.kind.is_float:
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.kind.signed else builder.icmp_unsigned
        left, right = self._align(other)
        return Val(self.code, compare(relation, left.ir, right.ir), MASK)

    def intrinsic(self, name: str, *others: Operand) -> Val:
        """A lane-wise LLVM intrinsic such as `sqrt`, `floor`, `rint`, `fabs` or `copysign`."""
        values = self._align(*others)
        return values[0].instruction(f"llvm.{name}.{values[0].suffix}", *values)

    def instruction(self, name: str, *operands: Val) -> Val:
        """Any LLVM intrinsic whose result has the type of this value."""
        result = self.code.call(name, self.kind.llvm(self.lanes), *(operand.ir for operand in operands))
        return Val(self.code, result, self.kind)

    def __add__(self, other: Operand) -> Val:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Val:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Val:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Val:
        """Division; integers round towards zero, here and in `//` and `%`."""
        return self._binary(other, "fdiv", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Val:
        return self._binary(other, "frem", "srem", "urem")

    def __and__(self, other: Operand) -> Val:
        return self._binary(other, "", "and_")

    def __or__(self, other: Operand) -> Val:
        return self._binary(other, "", "or_")

    def __xor__(self, other: Operand) -> Val:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Val:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Val:
        return self._binary(other, "", "ashr", "lshr")

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Val:
        return self.like(other) / self

    def __neg__(self) -> Val:
        return Val(self.code, self.code.builder.fneg(self.ir), self.kind) if self.kind.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.intrinsic("fabs") if self.kind.is_float else self.max(-self) if self.kind.signed else self

    def __lt__(self, other: Operand) -> Val:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Val:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Val:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Val:
        return self._compare(">=", other)

    def eq(self, other: Operand) -> Val:
        return self._compare("==", other)

    def ne(self, other: Operand) -> Val:
        return self._compare("!=", other)

    def select(self, yes: Operand, no: Operand) -> Val:
        """`yes` where this mask is set, else `no`. Two Python numbers give an index."""
        model = yes if isinstance(yes, Val) else no if isinstance(no, Val) else self.code.const(0, I64)
        _, chosen, other = model.splat(max(self.lanes, model.lanes))._align(yes, no)
        return Val(self.code, self.code.builder.select(self.ir, chosen.ir, other.ir), model.kind)

    def min(self, other: Operand) -> Val:
        """The smaller value; `other` if either is NaN, as one x86 instruction has it."""
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Val:
        """The larger value; `other` if either is NaN."""
        return (self > other).select(self, other)

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """`self * factor + addend`, rounded once."""
        return self.intrinsic("fma", factor, addend)

    def ceil_div(self, divisor: Val | int) -> Val:
        return (self + divisor - 1) // divisor

    def trailing_zeros(self) -> Val:
        return self.instruction(f"llvm.cttz.{self.suffix}", self, self.code.const(0, MASK))

    def splat(self, lanes: int) -> Val:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot combine {self.lanes} lanes with {lanes}")
        return self.code.const(0, self.kind, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: Val | int) -> Val:
        return Val(
            self.code, self.code.builder.extract_element(self.ir, self.code.index(index).ir), self.kind
        )

    def with_lane(self, index: Val | int, value: Val) -> Val:
        inserted = self.code.builder.insert_element(self.ir, value.ir, self.code.index(index).ir)
        return Val(self.code, inserted, self.kind)

    def shuffle(self, indices: Iterable[int], other: Val | None = None) -> Val:
        """The chosen lanes of this vector followed by `other`."""
        chosen = list(indices)
        if len(chosen) == 1 and other is None:
            return self.lane(chosen[0])
        first, second = self.ir, (self if other is None else other).ir
        order = self.code.vector(chosen, I32).ir
        return Val(self.code, self.code.builder.shuffle_vector(first, second, order), self.kind)

    def halves(self) -> tuple[Val, Val]:
        half = self.lanes // 2
        return self.shuffle(range(half)), self.shuffle(range(half, self.lanes))

    def reduce(self, combine: Callable[[Val, Val], Val]) -> Val:
        """Fold the upper half of the lanes onto the lower half, until one is left."""
        return self if self.lanes == 1 else combine(*self.halves()).reduce(combine)

    def pinned(self) -> Val:
        """The same vector, computed here and now.

        Left alone, LLVM reorders the sums of a tile until their terms no longer fit in registers.
        """
        if not (register := self.code.isa.register_class):
            return self
        identity = ir.FunctionType(self.ir.type, [self.ir.type])
        return Val(
            self.code, self.code.builder.asm(identity, "", f"={register},0", [self.ir], True), self.kind
        )

    def bitcast(self, kind: Kind) -> Val:
        """The same bits as elements of `kind`; the number of lanes follows."""
        lanes = self.lanes * self.kind.bits // kind.bits
        return Val(self.code, self.code.builder.bitcast(self.ir, kind.llvm(lanes)), kind)

    def to(self, kind: Kind) -> Val:
        """Convert. Floats round to nearest even and integers wrap.

        A float becomes an integer by truncation and must be in range, so clamp it first.
        """
        source = self.kind
        if kind == source:
            return self
        if source in (F16, BF16):
            return (_widen_f16(self) if source == F16 else (_bits(self) << 16).bitcast(F32)).to(kind)
        if kind in (F16, BF16):
            return (_narrow_f16 if kind == F16 else _narrow_bf16)(self.to(F32)).bitcast(kind)
        if source.is_float and kind.is_float:
            name = "fpext" if kind.bits > source.bits else "fptrunc"
        elif source.is_float:
            name = "fptosi" if kind.signed else "fptoui"
        elif kind.is_float:
            name = "sitofp" if source.signed else "uitofp"
        elif kind.bits <= source.bits:
            name = "trunc"
        else:
            name = "sext" if source.signed else "zext"
        return Val(self.code, getattr(self.code.builder, name)(self.ir, kind.llvm(self.lanes)), kind)


Operand = Val | float


def _bits(narrow: Val) -> Val:
    return narrow.bitcast(U16).to(U32)


def _half_type(lanes: int) -> Any:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def _widen_f16(half: Val) -> Val:
    code = half.code
    if code.isa.converts_f16:
        as_half = code.builder.bitcast(half.ir, _half_type(half.lanes))
        return Val(code, code.builder.fpext(as_half, F32.llvm(half.lanes)), F32)
    bits = _bits(half)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(bits.like(224 << 23), 112 << 23)
    subnormal = (magnitude.bitcast(I32).to(F32) * 2.0**-24).bitcast(U32)
    return ((magnitude < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).bitcast(F32)


def _narrow_f16(single: Val) -> Val:
    code = single.code
    if code.isa.converts_f16:
        as_half = code.builder.fptrunc(single.ir, _half_type(single.lanes))
        return Val(code, code.builder.bitcast(as_half, U16.llvm(single.lanes)), U16)
    magnitude = abs(single).bitcast(U32)
    normal = _round_off(magnitude - (112 << 23), 13).min(0x7C00)
    # Floats near one half are 2**-24 apart, like f16's subnormals, so this addition rounds for us.
    subnormal = (abs(single) + 0.5).bitcast(U32) - (126 << 23)
    result = single.ne(single).select(0x7E00, (magnitude < 113 << 23).select(subnormal, normal))
    return (result | (single.bitcast(U32) >> 16) & 0x8000).to(U16)


def _narrow_bf16(single: Val) -> Val:
    return single.ne(single).select(0x7FC0, _round_off(single.bitcast(U32), 16)).to(U16)


def _round_off(bits: Val, count: int) -> Val:
    """Drop the `count` lowest bits, rounding ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count
