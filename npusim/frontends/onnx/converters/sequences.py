"""Sequences of tensors. Their lengths and positions are known at import, so they leave no op behind."""

from npusim.frontends.onnx.builder import NodeBuilder, TensorList
from npusim.frontends.onnx.registry import converts
from npusim.ir import F32, I64, Array, DType, Value, require
from npusim.limits import MAX_NODES
from npusim.ops.layout import axis_of, joined, split, squeezed, unsqueezed


def _place(position: int, sequence: TensorList, past_end: bool = False) -> int:
    count = len(sequence.tensors)
    require(
        -count <= position < count + past_end,
        f"the position {position} is outside a sequence of {count} tensors",
    )
    return position + count * (position < 0)


@converts("SequenceEmpty")
def sequence_empty(b: NodeBuilder, *, dtype: DType | None = None) -> Value:
    return TensorList.of([], dtype or F32)


@converts("SequenceConstruct")
def sequence_construct(b: NodeBuilder, first: Value, *rest: Value) -> Value:
    return TensorList.of([first, *rest], first.dtype)


@converts("SequenceLength", type_only=0)
def sequence_length(b: NodeBuilder, sequence: TensorList) -> Value:
    return b.scalar(len(sequence.tensors), I64)


@converts("SequenceAt")
def sequence_at(b: NodeBuilder, sequence: TensorList, position: int) -> Value:
    return sequence.tensors[_place(position, sequence)]


@converts("SequenceInsert")
def sequence_insert(b: NodeBuilder, sequence: TensorList, x: Value, position: int | None = None) -> Value:
    tensors = list(sequence.tensors)
    tensors.insert(len(tensors) if position is None else _place(position, sequence, past_end=True), x)
    return TensorList.of(tensors, sequence.dtype)


@converts("SequenceErase")
def sequence_erase(b: NodeBuilder, sequence: TensorList, position: int = -1) -> Value:
    at = _place(position, sequence)
    return TensorList.of(sequence.tensors[:at] + sequence.tensors[at + 1 :], sequence.dtype)


@converts("SplitToSequence")
def split_to_sequence(
    b: NodeBuilder, x: Value, sizes: Array | None = None, *, axis: int = 0, keepdims: bool = True
) -> Value:
    axis = axis_of(axis, x.rank)
    if sizes is not None and sizes.ndim:
        return TensorList.of(split(b, x, axis, list(map(int, sizes))), x.dtype)
    size, each = x.shape[axis], 1 if sizes is None else int(sizes)
    require(each > 0, "the size of a part must be positive")
    require(size // each <= MAX_NODES, f"its parts are past the limit of {MAX_NODES:,} ops")
    parts = split(b, x, axis, [min(each, size - start) for start in range(0, size, each)])
    return TensorList.of(
        parts if keepdims or sizes is not None else [squeezed(b, x, [axis]) for x in parts], x.dtype
    )


@converts("ConcatFromSequence")
def concat_from_sequence(b: NodeBuilder, sequence: TensorList, *, axis: int, new_axis: bool = False) -> Value:
    require(sequence.tensors, "its sequence is empty")
    return joined(b, [unsqueezed(b, x, [axis]) if new_axis else x for x in sequence.tensors], axis)
