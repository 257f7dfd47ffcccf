"""Matrix products."""

from collections.abc import Callable
from functools import partial

from npusim.frontends.onnx.builder import NodeBuilder
from npusim.frontends.onnx.converters.common import as_float, plus
from npusim.frontends.onnx.registry import converts
from npusim.ir import Value, require
from npusim.ops.idioms import reshaped, times
from npusim.ops.layout import transposed


def with_vectors(b: NodeBuilder, x: Value, w: Value, multiply: Callable[[Value, Value], Value]) -> Value:
    """NumPy's rule for a product with a vector: it gains an axis, which the result loses again."""
    product = multiply(
        reshaped(b, x, (1, *x.shape)) if x.rank == 1 else x,
        reshaped(b, w, (*w.shape, 1)) if w.rank == 1 else w,
    )
    *batch, rows, columns = product.shape
    return reshaped(b, product, batch + [rows] * (x.rank > 1) + [columns] * (w.rank > 1))


def _swapped(b: NodeBuilder, x: Value) -> Value:
    return transposed(b, x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if x.rank > 1 else x


def product(b: NodeBuilder, x: Value, w: Value, transpose_b: bool = False) -> Value:
    """A batched product in the operands' dtype. No matrix engine takes wide integers, so those are summed."""
    if x.type.is_float:
        return b.matmul(x, w, transpose_b=transpose_b)
    columns = w if transpose_b else _swapped(b, w)
    require(x.shape[-1] == columns.shape[-1], f"{x.type} and {w.type} cannot be multiplied")
    terms = b.mul(
        reshaped(b, x, (*x.shape[:-1], 1, x.shape[-1])),
        reshaped(b, columns, (*columns.shape[:-2], 1, *columns.shape[-2:])),
    )
    return reshaped(b, b.reduce(terms, kind="sum", axis=-1), terms.shape[:-1])


@converts("MatMul")
def matmul(b: NodeBuilder, x: Value, w: Value) -> Value:
    return with_vectors(b, x, w, partial(product, b))


def _scaled(b: NodeBuilder, x: Value, factor: float) -> Value:
    require(x.type.is_float or factor == int(factor), f"integers cannot be scaled by {factor}")
    if factor == 1 or not x.type.is_float:
        return times(b, x, factor)
    return b.convert(b.mul(as_float(b, x), factor), x.dtype)


@converts("Gemm")
def gemm(
    b: NodeBuilder,
    x: Value,
    w: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    """With integers, `alpha` and `beta` must be whole numbers."""
    require(w.rank == 2, f"expected a matrix as its second input, not {w.type}")
    result = with_vectors(b, _swapped(b, x) if transA else x, w, partial(product, b, transpose_b=transB))
    return plus(b, _scaled(b, result, alpha), _scaled(b, addend, beta) if addend and beta else None)


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    b: NodeBuilder,
    x: Value,
    w: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(operand: Value, batch_last: bool, swap: bool) -> Value:
        if batch_last:
            operand = transposed(b, operand, (*range(1, operand.rank - 1), 0, operand.rank - 1))
        return _swapped(b, operand) if swap else operand

    return _scaled(b, matmul(b, arranged(x, transBatchA, transA), arranged(w, transBatchB, transB)), alpha)
