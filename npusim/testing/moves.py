"""How to draw each kind of op."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import (
    BOOL,
    F16,
    F32,
    I4,
    I8,
    I16,
    I32,
    I64,
    U4,
    U8,
    Builder,
    DType,
    Value,
    decomposition,
    definition,
    definitions,
)
from npusim.ir.traits import is_elementwise
from npusim.ops.matmul import activation_format
from npusim.testing.drawing import Accepts, Drawing, floating, formats, numeric

Move = Callable[[Drawing], Value]
MOVES: dict[str, Move] = {}


def move(function: Move) -> Move:
    MOVES[function.__name__.removeprefix("_")] = function
    return function


def _any(dtype: DType) -> bool:
    return True


def _multiplies(dtype: DType) -> bool:
    return dtype.is_float or dtype in (I8, U8, I16)


def _weight_type(d: Drawing, x: Value) -> DType:
    return x.dtype if x.type.is_float else d.choice([I8, I4, I16] if x.dtype is I16 else [I8, U8, I4])


def _octet(dtype: DType) -> bool:
    return dtype in (I8, U8)


def _accumulator(d: Drawing, x: Value) -> DType:
    return d.choice([F32, F32, F16]) if x.type.element is F16 else F32


def _elementwise(kind: str, accepts: Accepts, d: Drawing) -> Value:
    x = d.operand(accepts)
    if definition(kind).arity == 1:
        return d.b.op(kind, d.b.abs(x) if kind in ("sqrt", "log") and d.flip() else x)
    operands = [x, d.b.scalar(d.choice([2, 3, 1]), x.dtype) if kind == "pow" and d.flip() else d.partner(x)]
    return d.b.op(kind, *(operands[::-1] if kind != "pow" and d.flip() else operands))


def _takes(kind: str, dtype: DType) -> bool:
    """Whether an op's type rule accepts operands of one dtype, with no attribute."""
    b = Builder()
    try:
        return is_elementwise(b.emit(kind, [b.input("x", (2,), dtype)] * definition(kind).arity, {}))
    except NpusimError:
        return False


# A plain elementwise primitive or activation is drawn without a move of its own.
MOVES |= {
    kind: partial(_elementwise, kind, dtypes.__contains__)
    for kind, op_def in definitions().items()
    if op_def.arity == 1 or (op_def.arity == 2 and not op_def.composite)
    if (dtypes := {dtype for dtype in DType if _takes(kind, dtype)})
}


@move
def _select(d: Drawing) -> Value:
    x = d.operand(_any)
    return d.b.select(d.partner(x, BOOL), x, d.partner(x))


@move
def _cast(d: Drawing) -> Value:
    return d.b.cast(d.operand(_any), to=d.dtype(_any))


@move
def _leaky_relu(d: Drawing) -> Value:
    return d.b.leaky_relu(d.operand(), slope=d.choice([0.01, 0.2, 1.5, -0.5, 0.0]))


@move
def _gelu(d: Drawing) -> Value:
    return d.b.gelu(d.operand(), approximate=d.flip())


@move
def _swiglu(d: Drawing) -> Value:
    x = d.operand()
    return d.b.swiglu(x, d.tensor(x.shape, x.dtype))


@move
def _reshape(d: Drawing) -> Value:
    x = d.operand(_any)
    size = x.type.size
    rows = d.choice([n for n in range(1, min(size, 64) + 1) if size % n == 0])
    return d.b.reshape(x, shape=d.choice([(rows, size // rows), (size,), (size // rows, 1, rows)]))


@move
def _transpose(d: Drawing) -> Value:
    x = d.operand(_any, 2)
    return d.b.transpose(x, perm=d.rng.permutation(x.rank))


@move
def _slice(d: Drawing) -> Value:
    x = d.operand(_any, 1)
    taken = [range(size)[d.integer(0, size - 1) :: d.choice([1, 1, 2, -1, -3])] for size in x.shape]
    starts, sizes, steps = zip(*((r.start, d.integer(1, len(r)), r.step) for r in taken))
    return d.b.slice(x, starts=starts, sizes=sizes, steps=steps)


@move
def _broadcast(d: Drawing) -> Value:
    x = d.operand(_any, 0, 3)
    return d.b.broadcast(x, shape=[d.integer(1, 3) if size == 1 else size for size in (1, *x.shape)])


@move
def _iota(d: Drawing) -> Value:
    x = d.operand(numeric, 1)
    return d.b.add(x, d.b.convert(d.b.iota(size=x.shape[-1], to=d.choice([I32, I64, F32])), x.dtype))


@move
def _concat(d: Drawing) -> Value:
    x = d.operand(_any, 1)
    axis = d.axis(x)
    more = [d.tensor(x.type.with_axis(axis, d.integer(1, 5)).shape, x.dtype) for _ in range(d.integer(1, 2))]
    return d.b.concat(x, *more, axis=axis)


@move
def _gather(d: Drawing) -> Value:
    shape = d.choice([(3,), (), (2, 2)])
    if d.flip():
        table = d.constant((d.size(), d.size()), d.draw(formats()))
        return d.b.gather(table, d.indices(shape, table.shape[0]))
    x = d.operand(_any, 1, 3)
    axis = d.axis(x)
    return d.b.gather(x, d.indices(shape, x.shape[axis]), axis=axis)


@move
def _gather_elements(d: Drawing) -> Value:
    x = d.operand(_any, 1)
    axis = d.axis(x)
    return d.b.gather_elements(
        x, d.indices(x.type.with_axis(axis, d.integer(1, 4)).shape, x.shape[axis]), axis=axis
    )


@move
def _scatter(d: Drawing) -> Value:
    x, count = d.operand(numeric, 1), d.integer(1, 4)
    rows = d.tensor((count, *x.shape[1:]), x.dtype)
    mode = d.choice(["set", "add", "mul", "max", "min"])
    return d.b.scatter(x, d.indices((count,), x.shape[0]), rows, mode=mode)


@move
def _update(d: Drawing) -> Value:
    x = d.operand(_any, 1)
    axis = d.axis(x)
    cache = d.input(x.type.with_axis(axis, x.shape[axis] + d.integer(0, 3)).shape, x.dtype)
    return d.b.update(cache, x, axis=axis)


@move
def _reduce(d: Drawing) -> Value:
    x = d.operand(numeric, 1)
    return d.b.reduce(x, kind=d.choice(["sum", "max", "min", "prod"]), axis=d.axis(x), acc=_accumulator(d, x))


@move
def _cumsum(d: Drawing) -> Value:
    x = d.operand(numeric, 1)
    return d.b.cumsum(x, axis=d.axis(x))


@move
def _sort(d: Drawing) -> Value:
    x = d.operand(numeric, 1)
    return d.choice(d.b.emit("sort", [x], {"axis": d.axis(x), "descending": d.flip()}).results)


def placement(d: Drawing, x: Value) -> tuple[list[int], dict[str, Any]]:
    """A window that fits the spatial axes of `x`, and how it slides."""
    dilations = [d.choice([1, 1, 2]) for _ in x.shape[2:]]
    window = [d.integer(1, min(3, (size - 1) // gap + 1)) for size, gap in zip(x.shape[2:], dilations)]
    pads = [d.integer(0, size - 1) for size in window * 2]
    return window, {"strides": [d.integer(1, 2) for _ in window], "pads": pads, "dilations": dilations}


@move
def _pool(d: Drawing) -> Value:
    x = d.operand(numeric, 3, 5)
    window, place = placement(d, x)
    return d.b.pool(x, kind=d.choice(["max", "sum"]), window=window, **place)


def _filters(d: Drawing, x: Value) -> tuple[Value, dict[str, Any]]:
    window, place = placement(d, x)
    groups = d.choice([n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0])
    shape = (groups * d.integer(1, 5), x.shape[1] // groups, *window)
    return d.constant(shape, _weight_type(d, x)), {**place, "groups": groups}


@move
def _conv(d: Drawing) -> Value:
    x = d.operand(_multiplies, 3, 5)
    w, place = _filters(d, x)
    fill = [d.constant((), x.dtype)] if d.choice([False, False, True]) else []
    return d.b.conv(x, w, *fill, acc=_accumulator(d, x), **place)


@move
def _conv_integer(d: Drawing) -> Value:
    x = d.operand(_octet, 3, 4)
    w, place = _filters(d, x)
    zero = [d.constant(d.choice([(), w.shape[:1]]), w.dtype)] if d.flip() else []
    return d.b.conv_integer(x, w, d.tensor((), x.dtype), *zero, **place)


@move
def _indexed_matmul(d: Drawing) -> Value:
    x, experts = d.operand(min_rank=2), d.integer(1, 4)
    w = d.constant((experts, d.size(), x.shape[-1]), d.draw(formats()) if d.flip() else x.dtype)
    chosen = d.indices((*x.shape[:-2], 3 if x.shape[-2] == 1 else x.shape[-2]), experts)
    return d.b.indexed_matmul(x, w, chosen)


@move
def _matmul(d: Drawing) -> Value:
    x, n = d.operand(_multiplies, 2), d.size()
    k, form = x.shape[-1], d.choice(["plain", "weights", "both"]) if x.type.is_float else "plain"
    if form == "plain":
        transposed, batch = d.flip(), d.choice([(), x.shape[:-2]])
        w = d.tensor((*batch, n, k) if transposed else (*batch, k, n), _weight_type(d, x))
        return d.b.matmul(x, w, transpose_b=transposed, acc=_accumulator(d, x))
    w = d.constant((n, k), d.draw(formats()))
    a = x if form == "weights" else d.b.quantize(x, format=activation_format(w.type.format.group))
    return d.b.matmul(a, w, transpose_b=True, to=x.dtype)


@move
def _linear(d: Drawing) -> Value:
    """A layer as models have it: constant weights, a bias, and perhaps an activation and a residual."""
    x, n = d.operand(min_rank=2), d.size()
    y = d.b.add(d.b.matmul(x, d.constant((x.shape[-1], n), x.dtype)), d.constant((n,), x.dtype))
    if activation := d.choice([None, "relu", "gelu", "silu", "tanh"]):
        y = d.b.op(activation, y)
    return d.b.add(y, d.tensor(y.shape, y.dtype)) if d.flip() else y


@move
def _matmul_integer(d: Drawing) -> Value:
    x, n = d.operand(_octet, 2), d.size()
    w = d.tensor((x.shape[-1], n), d.choice([I8, U8]))
    zeros = d.tensor(d.choice([(), (x.shape[-2], 1)]), x.dtype), d.tensor(d.choice([(), (n,)]), w.dtype)
    return d.b.matmul_integer(x, w, *zeros)


@move
def _quantize(d: Drawing) -> Value:
    return d.b.quantize(d.operand(min_rank=1), format=activation_format(d.choice([None, 2, 8, 32])))


@move
def _dequantize(d: Drawing) -> Value:
    x = d.operand(min_rank=1)
    return d.b.add(x, d.b.dequantize(d.constant(x.shape, d.draw(formats())), to=x.dtype))


def _scale_and_zero(d: Drawing, x: Value, dtype: DType) -> tuple[Value, Value]:
    shape = d.choice([(), x.shape[-1:]])
    return d.b.constant(np.asarray(d.rng.uniform(0.01, 0.1, shape), np.float32)), d.constant(shape, dtype)


@move
def _quantize_linear(d: Drawing) -> Value:
    x = d.operand()
    return d.b.quantize_linear(x, *_scale_and_zero(d, x, d.choice([I8, U8, I4, U4])))


@move
def _dequantize_linear(d: Drawing) -> Value:
    x = d.operand(lambda dtype: dtype in (I8, U8, I4, U4))
    return d.b.dequantize_linear(x, *_scale_and_zero(d, x, x.dtype)[: d.integer(1, 2)])


@move
def _dynamic_quantize_linear(d: Drawing) -> Value:
    return d.b.dequantize_linear(*d.b.emit("dynamic_quantize_linear", [d.operand()], {}).results)


@move
def _rescale(d: Drawing) -> Value:
    x = d.operand(lambda dtype: dtype is I32)
    return d.b.rescale(x, *(d.partner(x, F32) for _ in range(d.integer(1, 2))), to=d.dtype(floating))


def _softmax(kind: str, d: Drawing) -> Value:
    x = d.operand()
    return d.b.op(kind, x, axis=d.axis(x), acc=_accumulator(d, x))


def _norm(kind: str, parameters: int, d: Drawing) -> Value:
    x = d.operand(min_rank=1)
    axes = d.choice([[x.rank - 1], d.axes(x)])
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))[axes[0] :]
    affine = [d.constant(shape, x.dtype) for _ in range(parameters - d.integer(0, parameters))]
    return d.b.op(kind, x, *affine, axes=axes, epsilon=d.choice([1e-5, 1e-12, 0.1]), acc=_accumulator(d, x))


MOVES |= {kind: partial(_softmax, kind) for kind in ("softmax", "log_softmax")}
MOVES |= {"layer_norm": partial(_norm, "layer_norm", 2), "rms_norm": partial(_norm, "rms_norm", 1)}


@move
def _mean(d: Drawing) -> Value:
    x = d.operand()
    return d.b.mean(x, axes=d.axes(x), acc=_accumulator(d, x))


@move
def _rope(d: Drawing) -> Value:
    x = d.operand(min_rank=2)
    if x.shape[-1] == 1:
        x = d.b.concat(x, x, axis=-1)
    shape = (x.shape[-2], d.choice([x.shape[-1] // 2, 1]))
    return d.b.rope(x, d.constant(shape, x.dtype), d.constant(shape, x.dtype), interleaved=d.flip())


@move
def _attention(d: Drawing) -> Value:
    q = d.operand(min_rank=2)
    q = q if q.rank == 4 else d.b.reshape(q, shape=(1, prod(q.shape[:-2]), *q.shape[-2:]))
    (batch, heads, queries, size), keys = q.shape, d.size()
    shape = (batch, d.choice([heads, 1]), keys, size)
    k, v = d.tensor(shape, q.dtype), d.tensor(shape, q.dtype)
    if d.choice([False, False, True]):
        k, v = (d.b.quantize(x, format=activation_format(None)) for x in (k, v))
    masks = [d.tensor(d.choice([(queries, keys), (batch, 1, 1, keys)]), q.dtype)] if d.flip() else []
    drawn: dict[str, list[Any]] = {
        "window": [0, 0, 3],
        "softcap": [0.0, 0.0, 2.0],
        "key_block": [0, 16, 32],
        "causal": [False, True],
        "mask_floor": [None, None, -0.5],
    }
    attrs = {name: d.choice(options) for name, options in drawn.items()}
    return d.b.attention(q, k, v, *masks, scale=size**-0.5, acc=_accumulator(d, q), **attrs)


_COMPOSITES = (
    "softmax log_softmax layer_norm rms_norm mean gelu silu sigmoid swiglu leaky_relu rope attention"
)


@move
def _spelled(d: Drawing) -> Value:
    op = MOVES[d.choice(_COMPOSITES.split())](d).producer
    assert op
    return d.b.inline(decomposition(op), op.operands)[0]


@move
def _fused(d: Drawing) -> Value:
    """A drawn op and an activation after it, as one op."""
    op = MOVES[d.choice(["linear", "layer_norm", "swiglu", "softmax"])](d).producer
    assert op
    inner = Builder()
    operands = [inner.input(f"in{index}", x.shape, x.type.element) for index, x in enumerate(op.operands)]
    result = inner.op(d.choice(["leaky_relu", "gelu", "relu"]), inner.copy(op, operands).result)
    return d.b.fused(*op.operands, body=inner.build({"out": result}))
