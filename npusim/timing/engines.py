"""The cycles that the matrix and vector engines need for a piece of work."""

from collections.abc import Callable, Iterable, Sequence
from math import prod

from npusim.ir import Op, Value, definition
from npusim.ops.tiling import Tiling
from npusim.target import Target
from npusim.target.machine import Matrix
from npusim.target.sections import Operand
from npusim.timing.counts import Count, down, larger, smaller, up

ShapeOf = Callable[[Value], Sequence[Count]]
"""The shape of each value in the piece that is being priced."""

_SOFTMAX = ("mul", "reduce", "sub", "exp", "reduce")  # what attention does to each score
_SCORE_BYTES = 4


def array_cycles(
    matrix: Matrix, operand: Operand, m: Count, n: Count, k: Count, count: Count = 1, run: Count = None
) -> Count:
    """`count` products of [m, k] and [k, n]. Each `run` entries of k are a sum of their own."""
    cycles = _passes(matrix, operand, m, n, k, count, run)
    return smaller(cycles, _passes(matrix, operand, n, m, k, count, run)) if matrix.swaps_operands else cycles


def _passes(
    matrix: Matrix, operand: Operand, m: Count, n: Count, k: Count, count: Count, run: Count
) -> Count:
    rate, rows, columns = matrix.rate_of(operand), matrix.rows, matrix.columns

    def steps(depth: float) -> Count:
        if run is None:
            return up(k / depth)
        whole = down(k / run)
        return whole * up(run / depth) + up((k - whole * run) / depth)

    load = rows if matrix.load_cycles is None else matrix.load_cycles
    if matrix.dataflow == "output":
        passes, stream, load = count * up(m / rows) * up(n / columns), steps(rate), 0
    else:
        held, stream = (n, m) if matrix.dataflow == "weight" else (m, n)
        passes = count * steps(rows * rate) * up(held / columns)
        # Arrays that have no pass of their own take a share of another's stream.
        stream = up(stream / larger(1, down(matrix.arrays / larger(passes, 1))))
    rounds, stream = up(passes / matrix.arrays), _padded(stream, matrix.stream_block)
    fill = rows - 1 if matrix.fill_cycles is None else matrix.fill_cycles
    skew = fill + (columns - 1 if matrix.drain_cycles is None else matrix.drain_cycles)
    if matrix.overlap == "none":
        return rounds * (load + stream + skew) / matrix.efficiency
    period = larger(stream + (skew if matrix.overlap == "load" else 0), load)
    return (load + (rounds - 1) * period + stream + skew) / matrix.efficiency


def matrix_op_cycles(op: Op, shape_of: ShapeOf, target: Target) -> tuple[Count, Count]:
    """What a matmul, conv or attention needs of the matrix engine, and of the vector engine."""
    if not all(x.type.size for x in op.operands):
        return 0, 0
    cycles = {"attention": _attention, "conv": _conv}.get(op.kind, _matmul)
    matrix, vector = cycles(op, shape_of, target)
    return matrix / target.stack.matrix_efficiency, vector


def is_matvec(op: Op) -> bool:
    return op.kind == "matmul" and 1 in op.result.shape[-2:] and op.operands[0].shape[-1] > 1


def matvec_cycles(op: Op, shape_of: ShapeOf, target: Target) -> tuple[Count, Count]:
    """The same for a matrix times a vector that leaves the array idle, and is summed in 32 bits."""
    size = prod(shape_of(op.result)) * shape_of(op.operands[0])[-1] * 4
    return 0, size * (
        vector_cycles("mul", target) + vector_cycles("reduce", target)
    ) / target.vector_bytes_per_cycle


def _conv(op: Op, shape_of: ShapeOf, target: Target) -> tuple[Count, Count]:
    matrix, operand = target.matrix, target.operand_type(op)
    (batch, _, *image), (filters, channels, *window) = shape_of(op.result), shape_of(op.operands[1])
    all_filters, group_channels = op.operands[1].shape[:2]
    group_filters = all_filters // op.attrs["groups"]
    plane = zip([1, *image][-2:], matrix.position_block)
    positions = batch * prod(image[:-2]) * prod(_padded(size, block) for size, block in plane)
    if matrix.depthwise_efficiency and group_channels == 1 < op.attrs["groups"]:
        peak = matrix.arrays * matrix.rows * matrix.columns * max(matrix.rate.values())
        rate = (
            peak * matrix.depthwise_efficiency / _width(op.operands[:1])
        )  # it is limited by the bytes that it reads
        return positions * prod(window) * _padded(filters, matrix.columns) / rate, 0

    groups = up(filters / group_filters)
    together = smaller(groups, max(1, matrix.columns // group_filters)) if matrix.packs_groups else 1
    is_image = op.operands[0].shape[1] <= matrix.image_channels
    channels = _padded(channels * together, matrix.image_channels if is_image else matrix.channel_block)
    sizes = positions, filters / groups * together, prod(window) * channels, up(groups / together)
    return array_cycles(matrix, operand, *sizes, None if matrix.packs_taps or is_image else channels), 0


def _padded(size: Count, block: int) -> Count:
    return up(size / block) * block


def _matmul(op: Op, shape_of: ShapeOf, target: Target) -> tuple[Count, Count]:
    result, weights = shape_of(op.result), shape_of(op.operands[1])
    # Batches that share their weights are just more rows.
    count, n, k = prod(weights[:-2]), result[-1], weights[-1 if op.attrs["transpose_b"] else -2]
    m, held = prod(result[:-1]) / count, op.operands[1].type
    group = held.format.group if held.quantised else None
    operand = target.operand_type(op)
    cycles = {"matrix": array_cycles(target.matrix, operand, m, n, k, count, group), "vector": 0}
    converted = operand in target.vector.convert_cycles
    if converted and target.matrix.transposed_cycles and _against_layout(op, target.matrix.columns):
        steps = count * m * n * k * target.cores / target.macs_per_cycle(operand)
        cycles["matrix"] += steps * target.matrix.transposed_cycles
    if held.quantised:
        rules, sums = target.weights, up(k / group) if group else k / held.shape[-1]
        cycles[rules.scale_engine] += count * m * n * sums / rules.scales_per_cycle
        if held.format.bits < 8:
            cycles[rules.unpack_engine] += count * n * k / rules.unpack_per_cycle
    return cycles["matrix"], cycles["vector"]


def _against_layout(op: Op, lanes: int) -> bool:
    """Whether a product must be transposed as it runs, if each matrix is stored the way that pads it less.

    A transposed result is free only if the left operand is transposed too, and is the larger, which stays put.
    """
    m, n, k = map(int, (*op.result.shape[-2:], op.operands[0].shape[-1]))

    def transposed(rows: int, columns: int) -> bool:
        return -rows % lanes * columns < -columns % lanes * rows

    return transposed(m, n) and not (transposed(m, k) and m >= n)


def _attention(op: Op, shape_of: ShapeOf, target: Target) -> tuple[Count, Count]:
    q, k, v = map(shape_of, op.operands[:3])
    count, keys = k[0] * k[1], k[2]
    rows = prod(q[:3]) / count  # heads that share their keys are just more rows
    products = ((keys, q[3]), (v[3], keys))
    matrix = sum(
        array_cycles(target.matrix, target.operand_type(op), rows, n, depth, count) for n, depth in products
    )

    costs, attrs = target.vector.cycles, op.attrs
    kinds = [
        *_SOFTMAX,
        *["add"] * (len(op.operands) - attrs["resume"] > 3),
        *["tanh"] * bool(attrs["softcap"]),
    ]
    per_score = costs.get("attention", sum(vector_cycles(kind, target) for kind in kinds))
    blocks = up(keys / attrs["key_block"]) if attrs["key_block"] else 1
    elements = count * rows * (keys * per_score + blocks * v[3] * vector_cycles("mul", target))
    for operand, shape in zip(op.operands[1:3], (k, v)):
        if operand.type.quantised:
            elements = elements + prod(shape) * vector_cycles("dequantize", target)
    return matrix, elements * _SCORE_BYTES / target.vector_bytes_per_cycle


def vector_work(tiling: Tiling, target: Target) -> dict[Op, tuple[Value, float]]:
    """For each vector op: the value whose elements it visits, and its cycles times bytes for each."""
    costs, work = target.vector.cycles, {}
    for op in tiling.graph.ops:
        visited, passes = cost.work(op) if (cost := definition(op.kind).cost) else (op.results[0], 0)
        if passes:
            work[op] = visited, vector_cycles(op.kind, target) * passes * _width((*op.operands, *op.results))
    for kind, ops in tiling.composites:
        if kind in costs and (parts := [op for op in ops if op in work]):
            widest = max(parts, key=lambda op: work[op][0].type.size)
            work |= {op: (work[op][0], 0.0) for op in parts}
            work[widest] = work[widest][0], costs[kind] * _width(ops[-1].results)
    return work


def vector_cycles(kind: str, target: Target) -> float:
    """The cycles of one vector of a primitive: the target's entry for it, or else that for its class."""
    costs, cost = target.vector.cycles, definition(kind).cost
    assert cost
    return costs.get(kind, costs.get(cost.like, 1))


def _width(values: Iterable[Value]) -> float:
    return max(value.type.element.bits for value in values) / 8
