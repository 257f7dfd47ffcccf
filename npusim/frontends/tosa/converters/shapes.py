"""Arithmetic on shapes, which is all done at import."""

import operator
from collections.abc import Callable, Sequence

from npusim.frontends.flatbuffer import Bool, Int32
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.operands import check_axis
from npusim.frontends.tosa.registry import Ints, converts
from npusim.ir import I64, Value, require


def _shape(b: OperatorBuilder, sizes: Sequence[int]) -> Value:
    require(all(abs(size) <= I64.range[1] for size in sizes), "its sizes do not fit 64 bits")
    return b.table(sizes, I64)


def _unary(op: str, function: Callable[[int], int], allowed: range) -> None:
    @converts(op, draft=True)
    def convert(b: OperatorBuilder, shape: Ints) -> Value:
        require(all(size in allowed for size in shape), f"it is not defined for {list(shape)}")
        return _shape(b, list(map(function, shape)))


def _binary(op: str, function: Callable[[int, int], int]) -> None:
    @converts(op, draft=True)
    def convert(b: OperatorBuilder, first: Ints, second: Ints) -> Value:
        return _shape(b, [function(*pair) for pair in zip(first, second, strict=True)])


_unary("EXP2_SHAPE", lambda size: 1 << size, range(63))
_unary("LOG2_CEIL_SHAPE", lambda size: (size - 1).bit_length(), range(1, 2**63))
_unary("LOG2_FLOOR_SHAPE", lambda size: size.bit_length() - 1, range(1, 2**63))
_binary("ADD_SHAPE", operator.add)
_binary("SUB_SHAPE", operator.sub)
_binary("MUL_SHAPE", operator.mul)
_binary("MOD_SHAPE", operator.mod)
_binary("DIV_FLOOR_SHAPE", operator.floordiv)
_binary("DIV_CEIL_SHAPE", lambda size, divisor: -(-size // divisor))
_binary("MAX_SHAPE", max)
_binary("MIN_SHAPE", min)


@converts("DIM", draft=True)
def dim(b: OperatorBuilder, x: Value, *, axis: Int32) -> Value:
    check_axis(x, axis)
    return _shape(b, [x.shape[axis]])


@converts("CONCAT_SHAPE", draft=True)
def concat_shape(b: OperatorBuilder, *shapes: Ints) -> Value:
    return _shape(b, [size for shape in shapes for size in shape])


@converts("SLICE_SHAPE", draft=True)
def slice_shape(b: OperatorBuilder, shape: Ints, start: Ints, size: Ints) -> Value:
    (first,), (count,) = start, size
    require(0 <= first < first + count <= len(shape), f"{list(shape)} has no {count} sizes from {first}")
    return _shape(b, shape[first : first + count])


@converts("ASSERT_EQUAL_SHAPE", draft=True)
def assert_equal_shape(
    b: OperatorBuilder, first: Ints, second: Ints, *, allow_broadcast: Bool
) -> list[Value]:
    pairs = zip(first, second, strict=True)
    equal = all(x == y or (allow_broadcast and 1 in (x, y)) for x, y in pairs)
    require(equal, f"the shapes {list(first)} and {list(second)} differ")
    return []
