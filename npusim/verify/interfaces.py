"""Gives a second model the interface of the first: its names, its layouts, and floats in the place of codes."""

from collections.abc import Mapping
from dataclasses import replace

from npusim.errors import NpusimError, suggest
from npusim.ir import Builder, Graph, Op, Value, inline, require
from npusim.ops.idioms import reshaped
from npusim.verify.layouts import order_for
from npusim.verify.links import compatible
from npusim.verify.params import QuantParams, is_code, stated_params

Scales = Mapping[str, tuple[float, int]]


def adapted(lowered: Graph, source: Graph, scales: Scales | None = None) -> tuple[Graph, list[str]]:
    """The second model behind the first's inputs and outputs, and a note on each that had to be converted.

    Names that differ are paired in order. `scales` has those of tensors for which the model states none.
    """
    known = {x.name for op in lowered.ops for x in op.results} | {*lowered.inputs, *lowered.outputs}
    for name in (scales or {}).keys() - known:
        raise NpusimError(f"--scale: the lowered model has no tensor '{name}'; {suggest(name, known)}")
    for name, (scale, _) in (scales or {}).items():
        require(0 < scale < float("inf"), f"--scale {name}: a scale must be positive and finite")
    ends = {**lowered.inputs, **lowered.outputs}
    given = {ends[name].name if name in ends else name: x for name, x in (scales or {}).items()}
    lowered = replace(lowered, scales={**lowered.scales, **given}, states={})
    inputs, outputs = _paired(lowered.inputs, source.inputs), _paired(lowered.outputs, source.outputs)
    for name in inputs.keys() - source.inputs.keys():
        raise NpusimError(
            f"the lowered model has an input '{name}' that the source lacks; give both the same"
        )
    for name in lowered.extents.keys() - source.extents.keys():
        raise NpusimError(
            f"the lowered model has an extent '{name}' that the source lacks; give both the same"
        )
    for name in source.outputs.keys() - outputs.keys():
        raise NpusimError(f"the lowered model has no output '{name}'; it has {', '.join(outputs)}")
    paired = replace(lowered, inputs=inputs, outputs={name: outputs[name] for name in source.outputs})
    sides = ((paired.inputs, source.inputs), (paired.outputs, source.outputs))
    if all(_alike(x, theirs[name]) for ours, theirs in sides for name, x in ours.items()):
        return paired, []
    adapter = _Adapter(source, paired)
    return adapter.graph(), adapter.notes


def _paired(ours: Mapping[str, Value], theirs: Mapping[str, Value]) -> dict[str, Value]:
    """Among names that differ, those of tensors with equally many elements go together first."""
    strangers, free = [x for x in ours if x not in theirs], [x for x in theirs if x not in ours]
    names = {}
    for name in strangers if len(strangers) == len(free) else ():
        names[name] = max(free, key=lambda other: theirs[other].type.size == ours[name].type.size)
        free.remove(names[name])
    return {names.get(name, name): value for name, value in ours.items()}


def _alike(ours: Value, theirs: Value) -> bool:
    return ours.shape == theirs.shape and compatible(ours, theirs)


class _Adapter:
    def __init__(self, source: Graph, lowered: Graph) -> None:
        self._source, self._lowered, self._b = source, lowered, Builder()
        self.notes: list[str] = []

    def graph(self) -> Graph:
        b, source, lowered = self._b, self._source, self._lowered
        operands = []
        for name, x in lowered.inputs.items():
            theirs = source.inputs[name]
            with b.at(name):
                made = self._converted(b.input(name, theirs.shape, theirs.type.element), theirs, x)
            if not _alike(made, x):
                raise NpusimError(
                    f"the input '{name}' is {theirs.type} in the source, but {x.type} in the lowered model; "
                    "give both the same sizes, with --shape if they leave them open"
                )
            operands.append(b.convert(made, x.dtype) if made.type != x.type else made)
            self._note("input", name, x, theirs)

        def copy(op: Op, operands: list[Value]) -> tuple[Value, ...]:
            return b.copy(op, operands).results

        outputs = {}
        for (name, x), result in zip(lowered.outputs.items(), inline(lowered, operands, copy)):
            with b.at(name, x.producer.sources if x.producer else ()):
                outputs[name] = self._converted(result, x, source.outputs[name])
            self._note("output", name, x, source.outputs[name])
        return replace(b.build(outputs), scales=lowered.scales)

    def _note(self, side: str, name: str, ours: Value, theirs: Value) -> None:
        if not _alike(ours, theirs) and ours.type.size == theirs.type.size:
            codes = f", with {self._params(ours)}" if is_code(ours) and theirs.type.is_float else ""
            self.notes.append(f"the lowering holds the {side} '{name}' as {ours.type}{codes}")

    def _converted(self, x: Value, old: Value, new: Value) -> Value:
        """`x`, which has the type of `old`, as near to the type of `new` as a layout and a scale bring it."""
        b = self._b
        if x.type.quantised or new.type.quantised or x.type.size != new.type.size:
            return x
        recodes = x.dtype is not new.dtype and all(is_code(each) or each.type.is_float for each in (x, new))
        if recodes and is_code(x):
            x = b.dequantize_linear(x, *self._params(old).constants(b))
        if (order := order_for(x.shape, new.shape)) and x.shape != new.shape:
            x = b.transpose(x, perm=order)
        elif [size for size in x.shape if size > 1] == [size for size in new.shape if size > 1] or 1 in (
            x.rank,
            new.rank,
        ):
            x = reshaped(b, x, new.shape)
        return (
            b.quantize_linear(x, *self._params(new).constants(b))
            if recodes and is_code(new) and x.shape == new.shape
            else x
        )

    def _params(self, codes: Value) -> QuantParams:
        theirs = codes in (*self._source.inputs.values(), *self._source.outputs.values())
        if params := stated_params(codes, self._source if theirs else self._lowered, past_views=True):
            return params
        raise NpusimError(
            f"'{codes.name}' holds {codes.dtype} codes where the other model has floats, and its file does not say "
            f"what they stand for; add --scale {codes.name}=SCALE,ZERO"
        )
