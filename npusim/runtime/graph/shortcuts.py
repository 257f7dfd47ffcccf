"""Groups of primitives that the host runs as one op. None changes a bit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from npusim.ir import F32, I8, I32, U8, Builder, Extent, Graph, Op, Shape, Value
from npusim.ir.rewrite import Match, Pattern, either, number, op

_WIDE = 16  # columns: so many fill the lanes on any host


class Shortcut(NamedTuple):
    """An op that gives the same result. Its operands need not obey the type rule of its kind."""

    kind: str
    operands: tuple[Value, ...]
    attrs: Mapping[str, Any]


def has_extent(value: Value) -> bool:
    return any(isinstance(size, Extent) for size in value.shape)


def _is_whole(reduction: Op) -> bool:
    return not (reduction.attrs["raw"] or reduction.attrs["resume"])


def _sum_of_bytes(m: Match) -> Shortcut | None:
    """The zero points of integer products need these. The bytes are widened as they are read."""
    return Shortcut("reduce", (m["x"],), m.root.attrs) if m["x"].dtype in (I8, U8) else None


def _unsigned_product(m: Match) -> Shortcut | None:
    """Unsigned activations were shifted to signed ones, and the weights' sums make up for just that."""
    product, weights = m.op("product"), m["weights"]
    by_columns = not product.attrs["transpose_b"] and m.op("sums").attrs["axis"] == weights.rank - 2
    if (
        by_columns
        and m["x"].dtype is U8
        and m["x"].shape == product.operands[0].shape
        and m.root.result.type == m["product"].type
    ):
        return Shortcut("matmul", (m["x"], weights), product.attrs)
    return None


def _first_extreme(m: Match) -> Shortcut | None:
    """ArgMax and ArgMin: the least index at which an element equals the extreme, or is NaN."""
    x, axis, extreme = m["x"], m.root.attrs["axis"], m.op("extreme").attrs
    if (
        extreme["kind"] not in ("max", "min")
        or extreme["acc"] is not F32  # A rounded extreme may equal no element.
        or extreme["axis"] != axis
        or x.shape != m.root.operands[0].shape
    ):
        return None
    length, places = x.shape[axis], m["places"]
    if x.type.is_float != ("either" in m) or has_extent(x) or not length or number(m["none"]) != length:
        return None
    if places.dtype is not I32 or not _lies_along(places, x.shape, axis) or not _counts_up(places):
        return None
    return Shortcut("host_first_extreme", (x,), {"kind": extreme["kind"], "axis": axis})


def _exclusive_sum(m: Match) -> Shortcut | None:
    """Leading zeros stay zeros, so they need not be joined on first."""
    along = m.op("joined").attrs["axis"] == m.root.attrs["axis"]
    return Shortcut("cumsum", (m["x"],), m.root.attrs) if along else None


def _blend(m: Match) -> Shortcut | None:
    """Linear Resize along one axis: two gathers of one table, each weighed along that axis, and their sum."""
    x, axis, type = m["x"], m.op("taken1").attrs["axis"], m.root.result.type
    if (
        x.type.element is not F32
        or not x.type.size
        or has_extent(x)
        or has_extent(m.root.result)
        or type.rank != x.rank
    ):
        return None
    for tap in "12":
        fits = m.op(f"taken{tap}").attrs["axis"] == axis and m[f"taken{tap}"].type == type
        if not fits or not _lies_along(m[f"weights{tap}"], type.shape, axis):
            return None
    return Shortcut("host_blend", (x, m["at1"], m["weights1"], m["at2"], m["weights2"]), {"axis": axis})


def _lies_along(vector: Value, shape: Shape, axis: int) -> bool:
    return vector.shape == (shape[axis], *[1] * (len(shape) - 1 - axis))


def _counts_up(value: Value) -> bool:
    if maker := value.producer:
        return maker.kind == "iota" or (maker.kind == "reshape" and _counts_up(maker.operands[0]))
    return bool(value.recipe and np.array_equal(value.recipe.array().ravel(), np.arange(value.type.size)))


_SHIFTED = op("cast", op("sub", op("cast", "x", to=I32), 128), to=I8)
_SUMS = op("reduce", "weights", kind="sum").where(_is_whole).named("sums")  # after `_sum_of_bytes`
_EQUAL = op("eq", "x", op("reduce", "x").where(_is_whole).named("extreme"))
_FOUND = either(op("or", _EQUAL, op("not", op("eq", "x", "x"))).named("either"), _EQUAL)
_TAPS = [op("mul", op("gather", "x", f"at{n}").named(f"taken{n}"), f"weights{n}") for n in "12"]
_SHORTCUTS: list[tuple[Pattern, Callable[[Match], Shortcut | None]]] = [
    (op("reduce", op("cast", "x", to=I32), kind="sum"), _sum_of_bytes),
    (
        op("sub", op("matmul", _SHIFTED, "weights").named("product"), op("mul", -128, _SUMS)),
        _unsigned_product,
    ),
    (op("reduce", op("select", _FOUND, "places", "none"), kind="min").where(_is_whole), _first_extreme),
    (op("cumsum", op("concat", op("broadcast", 0), "x").named("joined")), _exclusive_sum),
    (op("add", *_TAPS), _blend),
]
_ROOTS = {kind for pattern, _ in _SHORTCUTS for kind in pattern.kinds or ()}


def takes_unsigned(product: Op, left: Value, weights: Value) -> bool:
    """Whether this is a wide product of signed bytes with constant ones, whose kernel wants 128 added to `left`."""
    if (left.type.element, weights.type.element) != (I8, I8) or not weights.recipe or has_extent(weights):
        return False
    if product.kind == "matmul":
        return product.result.shape[-1] >= _WIDE
    return weights.shape[0] >= _WIDE * product.attrs["groups"] and weights.shape[1] > 1


def unsigned_form(codes: Value) -> tuple[Graph, Value]:
    """A graph that adds 128 to signed codes, and its operand. Most were unsigned before, and then it is empty."""
    b, found = Builder(), None
    if codes.producer:
        found = next(iter(_SHIFTED.matches(codes, Match(codes.producer, None, {}, ()))), None)
    if found and found["x"].type == codes.type.with_element(U8):
        return b.build({"out": b.input("in", codes.shape, U8)}), found["x"]
    shifted = b.add(b.cast(b.input("in", codes.shape, I8), to=I32), 128)
    return b.build({"out": b.cast(shifted, to=U8)}), codes


def shortcut(root: Op) -> Shortcut | None:
    """A quicker way to the result of an op. The ops that it skips still run if anything else reads them."""
    for pattern, build in _SHORTCUTS if root.kind in _ROOTS else ():
        for match in pattern.matches(root.result, Match(root, None, {}, ())):
            if found := build(match):
                return found
    return None
