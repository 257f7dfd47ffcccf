"""Choosing among the software stacks of a chip."""

from msgspec.structs import replace

from npusim.errors import NpusimError, suggest
from npusim.ir import Graph
from npusim.target.evidence import fingerprint
from npusim.target.files import stacked
from npusim.target.keys import stack_names
from npusim.target.spec import Target


def with_stack(target: Target, name: str) -> Target:
    """The chip under one of its stacks. A target that has just one is returned as it is."""
    if not target.stacks:
        return target
    if name not in (names := stack_names(target.stacks)):
        raise NpusimError(f"{target.name} has no stack '{name}'; {suggest(name, names)}")
    chosen = stacked(target, name, target.name)
    if target.calibration.fingerprint == fingerprint(target):
        return replace(chosen, calibration=replace(chosen.calibration, fingerprint=fingerprint(chosen)))
    return chosen


def for_decoders(target: Target) -> Target:
    return _serving(target, "decoders")


def for_graph(target: Target, graph: Graph) -> Target:
    """The chip under the stack that would run a graph."""
    return _serving(target, "decoders" if is_decoder(graph) else "graphs")


def is_decoder(graph: Graph) -> bool:
    return any(op.attrs.get("causal") for op in graph.ops)


def _serving(target: Target, models: str) -> Target:
    names = stack_names(target.stacks)
    fitting = (name for name in names if target.stacks.get(f"{name}.serves", "graphs") == models)
    return with_stack(target, target.stack.name or next(fitting, next(iter(names), "")))
