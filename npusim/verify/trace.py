"""Runs a lowering from its inputs beside the source: the accumulated error, and the first overflow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npusim.ir import Array, Data, Op, Value
from npusim.ops.bounds import real
from npusim.ops.reference import round_to
from npusim.verify.graphs import Evaluator, Flat, Held, sources_within, stream
from npusim.verify.links import Links
from npusim.verify.measure import relative_error, sketch
from npusim.verify.overflow import Spill, spills_of
from npusim.verify.verdict import Layer, Overflow


def bound_to(values: Mapping[str, Value], inputs: Mapping[str, Data]) -> dict[Value, Data]:
    """Inputs by value, rounded to its dtype."""
    return {
        x: round_to(real(inputs[name]), x.dtype) if x.type.is_float else inputs[name]
        for name, x in values.items()
    }


@dataclass
class Baseline:
    """The source in real arithmetic: a sketch of every value, and its outputs in full."""

    sketches: dict[Value, Array] = field(default_factory=dict)
    outputs: dict[str, Data] = field(default_factory=dict)

    @staticmethod
    def of(source: Flat, inputs: Held) -> "Baseline":
        made = Baseline()
        for value, data in stream(source.graph, inputs):
            made.sketches[value] = sketch(real(data))
            made.outputs |= {name: data for name, x in source.graph.outputs.items() if x is value}
        return made


@dataclass
class Trace:
    layers: list[Layer] = field(default_factory=list)
    outputs: dict[str, Data] = field(default_factory=dict)
    overflow: Overflow | None = None

    @staticmethod
    def of(
        lowered: Flat, inputs: Mapping[str, Data], links: Links, baseline: Baseline, step: Evaluator
    ) -> "Trace":
        """`step` runs each op, fused as it is. `links` lead to the values of the baseline."""
        made, graph = Trace(), lowered.whole
        spills: list[tuple[Op, Spill]] = []

        def watched(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
            if all(spill.masks for _, spill in spills):
                spills.extend((op, spill) for spill in spills_of(op, operands))
            return step(op, operands)

        for value, data in stream(graph, bound_to(graph.inputs, inputs), watched):
            made.outputs |= {name: data for name, x in graph.outputs.items() if x is value}
            link, op = links.get(lowered.values.get(value, value)), value.producer
            if link and op and value is op.results[0]:
                ours = real(link.as_source(data))
                error = relative_error(sketch(ours), baseline.sketches[link.source])
                made.layers.append(Layer(op.name, op.label, list(op.sources), error))
        finite = all(np.isfinite(real(data)).all() for data in made.outputs.values())
        harmful = [found for found in spills if not found[1].masks] or ([] if finite else spills)
        for op, spill in harmful[:1]:
            sources = list(sources_within(spill.op, op))
            made.overflow = Overflow(op.name, spill.op.kind, sources, spill.peak, hidden=finite)
        return made
