"""Evaluates ops and graphs in NumPy. It shares no arithmetic with the kernels.

Floats are held as float64 and integers as int64, wrapped to their own width. Unless `rounded` is set,
no float is ever rounded: casts between float types do nothing, and the result is the ideal one.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Data, DType, Graph, Op, Value, decomposition, definition, interpret
from npusim.ir.extents import bind_extents, resolve_extents
from npusim.quant import Quantised


def widen(data: Data) -> Data:
    """A tensor as the reference holds it."""
    if isinstance(data, Quantised) or data.dtype in (np.bool_, np.float64):
        return data
    return data.astype(np.float64 if DType.of(data.dtype).is_float else np.int64, copy=False)


def round_to(values: Array, dtype: DType) -> Array:
    """Float64 values rounded to a float type and widened again."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(dtype.numpy).astype(np.float64)


def constant_data(value: Value) -> Data:
    assert value.recipe is not None
    return widen(value.recipe.read())


def raw_result(op: Op, *operands: Data) -> Any:
    """What a primitive's reference gives, before floats round and integers wrap."""
    reference = definition(op.kind).reference
    assert reference
    return reference(op, *operands)


def own_result(op: Op, operands: Sequence[Data], shape: Sequence[int]) -> Array:
    """What a plugin's arithmetic gives. It gets copies of the operands, in their own dtypes."""
    function, dtype = definition(op.kind).arithmetic, op.result.dtype
    assert function
    try:
        with np.errstate(all="ignore"):
            arrays = [np.array(data).astype(x.dtype.numpy) for data, x in zip(operands, op.operands)]
            result = np.asarray(function(*arrays, **op.attrs))
    except Exception as error:
        raise NpusimError(f"the arithmetic of {op.kind} fails: {type(error).__name__}: {error}") from error
    if (
        result.shape != tuple(shape)
        or (result.dtype.kind in "biu") == dtype.is_float
        or result.dtype.kind in "OSUc"
    ):
        found = f"{result.dtype}{list(result.shape)}"
        raise NpusimError(f"the arithmetic of {op.kind} gives {found}, and must give {dtype}{list(shape)}")
    with np.errstate(over="ignore"):
        return result.astype(dtype.numpy)


def evaluate_op(op: Op, operands: Sequence[Data], rounded: bool = False) -> tuple[Data, ...]:
    """The results of one op without extents, from widened operands."""
    if rounded and definition(op.kind).arithmetic:
        return (widen(own_result(op, operands, op.result.shape)),)
    if definition(op.kind).composite:
        return _run(decomposition(op), operands, rounded)
    with np.errstate(all="ignore"):
        results = raw_result(op, *operands)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(_settle(data, value, rounded) for data, value in zip(results, op.results))


def evaluate(
    graph: Graph,
    inputs: Mapping[str, Data],
    extents: Mapping[str, int] | None = None,
    rounded: bool = False,
) -> dict[str, Data]:
    """The valid part of each output, widened. With `rounded`, every primitive rounds to its result type."""
    if missing := [name for name in graph.inputs if name not in inputs]:
        raise NpusimError(f"no values were given for the inputs {', '.join(missing)}")
    bound = bind_extents(graph, resolve_extents(graph, extents))
    valid = [
        widen(inputs[name][tuple(map(slice, value.shape))] if value.shape else inputs[name])
        for name, value in bound.inputs.items()
    ]
    return dict(zip(graph.outputs, _run(bound, valid, rounded)))


def _run(graph: Graph, inputs: Sequence[Data], rounded: bool) -> tuple[Data, ...]:
    return interpret(graph, inputs, partial(evaluate_op, rounded=rounded), constant_data)


def _settle(result: Any, value: Value, rounded: bool) -> Data:
    if isinstance(result, Quantised):
        return result
    dtype = value.dtype
    if dtype.is_float:
        return round_to(result, dtype) if rounded else np.asarray(result, np.float64)
    if not dtype.is_integer:
        return np.asarray(result != 0)
    whole, low = np.asarray(result, np.int64), dtype.range[0]
    return whole if dtype.bits == 64 else np.asarray(((whole - low) & ((1 << dtype.bits) - 1)) + low)
