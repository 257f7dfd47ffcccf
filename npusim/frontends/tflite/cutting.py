"""Cutting a model at named tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from shlex import quote

from npusim.errors import NpusimError, suggest
from npusim.frontends.tflite.schema import Operator, SubGraph


def cut(subgraph: SubGraph, inputs: Sequence[str], outputs: Sequence[str]) -> SubGraph:
    """The operators that lead to `outputs`, with `inputs` beside those of the model's own that they need."""
    indices = {subgraph.name(index): index for index in range(len(subgraph.tensors))}
    for name in (*inputs, *outputs):
        if name not in indices:
            raise NpusimError(f"it has no tensor named {name!r}; {suggest(name, indices)}")
    given, wanted = [indices[name] for name in inputs], tuple(indices[name] for name in outputs)
    needed, kept = set(wanted or subgraph.outputs), list[Operator]()
    for operator in reversed(subgraph.operators):
        # One without outputs sets a variable, which matters only to the operators after it.
        if needed.intersection(operator.outputs).difference(given) or (kept and not operator.outputs):
            needed.update(operator.inputs)
            kept.append(operator)
    free = dict.fromkeys([*(index for index in subgraph.inputs if index in needed), *given])
    return replace(subgraph, inputs=tuple(free), outputs=wanted or subgraph.outputs, operators=kept[::-1])


def proposal(subgraph: SubGraph, lost: Collection[int], computed: Collection[int]) -> list[str]:
    """The cut before the operators whose results are `lost`, at tensors that were `computed`."""
    behind = set(subgraph.outputs)
    for operator in reversed(subgraph.operators):
        if any(index in behind and index in lost for index in operator.outputs):
            behind.update(operator.inputs)
    names = [subgraph.name(index) for index in computed if index in behind]
    options = " ".join(f"--cut-output {quote(name) if name.isprintable() else repr(name)}" for name in names)
    return (
        [f"to take the part before these ops, add {options}"] if names and not behind.isdisjoint(lost) else []
    )
