"""Checks that a graph is well formed, whoever made it."""

from npusim.errors import NpusimError
from npusim.ir.builder import Builder
from npusim.ir.graph import Graph, Op, Value
from npusim.ir.types import Extent


def verify_graph(graph: Graph) -> None:
    """Raises an error that names the first op or output that breaks a rule."""
    defined, names = set(graph.inputs.values()), set()
    for op in graph.ops:
        try:
            if op.name in names:
                raise NpusimError("another op has the same name")
            _verify_op(op, defined)
        except NpusimError as error:
            raise NpusimError(f"op '{op.name}': {error}") from None
        names.add(op.name)
        defined.update(op.results)
    for name, value in graph.outputs.items():
        if value not in defined and value.recipe is None:
            raise NpusimError(f"nothing computes the output '{name}'")
    verify_interface(graph)


def _verify_op(op: Op, defined: set[Value]) -> None:
    for operand in op.operands:
        if operand not in defined and operand.recipe is None:
            raise NpusimError(f"it reads {operand!r} before anything computes it")
    inferred = [value.type for value in Builder().emit(op.kind, op.operands, op.attrs).results]
    if inferred != [value.type for value in op.results]:
        raise NpusimError(f"its result should be {', '.join(map(str, inferred))}")
    if isinstance(body := op.attrs.get("body"), Graph):
        verify_graph(body)


def verify_interface(graph: Graph) -> None:
    """The rules on extents and states, which the builder cannot check op by op."""
    for value in (*graph.inputs.values(), *graph.constants, *(x for op in graph.ops for x in op.results)):
        for size in value.shape:
            if isinstance(size, Extent) and (graph.extents[size.name] != size or size < 1):
                raise NpusimError(f"the extent '{size.name}' must have one capacity, of at least 1")
    for before, after in graph.states.items():
        if before not in graph.inputs or after not in graph.outputs:
            raise NpusimError(f"a state pairs an input with an output, and '{before}' and '{after}' are not")
        held, updated = graph.inputs[before].type, graph.outputs[after].type
        if held != updated:
            raise NpusimError(f"the state '{before}' is {held}, but its update '{after}' is {updated}")
