"""A program as a plain function of tensors.

Weights become inputs, so that the exporter never reads or copies them, and works as well when there are none.
Whatever the program updates in place becomes a further output, since the exporter would drop the update.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npusim.frontends.pytorch.smoothing import RESPELLINGS, is_mistranslated, smooth
from npusim.ir import require

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


@dataclass(frozen=True)
class FlatProgram:
    program: ExportedProgram
    names: list[str]
    """Of its inputs, in order: the user's own, and the paths of weights."""
    examples: dict[str, torch.Tensor]
    """The user's inputs, whose sizes may be symbols."""
    weights: dict[str, torch.Tensor]
    outputs: list[str]
    updated: list[str]
    """The inputs whose new values follow the outputs."""


def flattened(program: ExportedProgram) -> FlatProgram:
    call = program.module_call_graph[0].signature
    assert call is not None
    given = iter(argument_names(program))
    if _needs_tracing(program):
        program = program.run_decompositions(dict(RESPELLINGS))
    graph, signature = copy.deepcopy(program.graph), program.graph_signature
    stored = {**program.state_dict, **program.constants}

    inputs, examples, weights = {}, {}, {}
    for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder")):
        name = spec.target or next(given)
        if not isinstance(spec.arg, TensorArgument):
            _fix_number(graph, node, name)
            continue
        inputs[spec.arg.name] = name, node
        if spec.kind is InputKind.USER_INPUT:
            examples[name] = node.meta["val"]
        else:
            weights[name] = stored[name]

    results, outputs, updates = graph.output_node(), {}, {}
    labels = _leaf_names(call.out_spec, "output")
    for spec, node in zip(signature.output_specs, results.args[0]):
        if spec.kind in _UPDATES:
            updates[inputs[spec.target][0] if spec.target in inputs else spec.target] = node
        elif (
            spec.kind is OutputKind.USER_OUTPUT
            and (label := next(labels))
            and isinstance(spec.arg, TensorArgument)
        ):
            outputs[label] = node
    require(outputs or updates, "it returns no tensor")
    results.args = ((*outputs.values(), *updates.values()),)
    nodes = [node for _, node in inputs.values()]
    smooth(graph)
    flat = _program(program, graph, nodes, list(results.args[0]))
    return FlatProgram(flat, [name for name, _ in inputs.values()], examples, weights, [*outputs], [*updates])


def argument_names(program: ExportedProgram) -> list[str]:
    """The parameters of `forward`. The graph has them in lower case, and alone names the parts of nested ones."""
    call, specs = program.module_call_graph[0].signature, program.graph_signature.input_specs
    own = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]
    spelled = {name.lower(): name for name in (call and call.forward_arg_names) or ()}
    return [spelled.get(name, name) for name in own]


def _needs_tracing(program: ExportedProgram) -> bool:
    """Whether it has updates in place to make explicit, calls to respell, or quantised tensors to take apart."""
    modules = (each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    nodes = [node for each in modules for node in each.graph.nodes]
    schemas = (getattr(node.target, "_schema", None) for node in nodes)
    stored = (*program.state_dict.values(), *program.constants.values())
    return (
        any(schema and schema.is_mutable for schema in schemas)
        or any(map(is_mistranslated, nodes))
        or any(map(is_traceable_wrapper_subclass, stored))
    )


def _fix_number(graph: torch.fx.Graph, node: torch.fx.Node, name: str) -> None:
    """An argument that is no tensor keeps the value that it had in the export."""
    value = node.meta.get("val")
    number = value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value
    require(not node.users or isinstance(number, int | float), f"its input '{name}' is no tensor or number")
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.node.map_arg(
            (user.args, user.kwargs), lambda x: number if x is node else x
        )
    graph.erase_node(node)


def _leaf_names(spec: Any, name: str, nested: bool = False) -> Iterator[str]:
    """Entries of a dict or a named tuple go by their keys, and others by their places."""
    if spec.is_leaf():
        yield name
        return
    keys = getattr(spec.context, "_fields", spec.context)
    named = (
        isinstance(keys, list | tuple)
        and len(keys) == spec.num_children
        and all(isinstance(key, str) for key in keys)
    )
    for index, child in enumerate(spec.children()):
        label = keys[index] if named and not nested else f"{name}_{keys[index] if named else index}"
        yield from _leaf_names(child, label, nested=True)


def _program(
    source: ExportedProgram, graph: torch.fx.Graph, inputs: list[torch.fx.Node], outputs: list[torch.fx.Node]
) -> ExportedProgram:
    signature = ExportGraphSignature(
        [InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None) for node in inputs],
        [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in outputs],
    )
    arguments = pytree.tree_structure(((0,) * len(inputs), {}))
    results = pytree.tree_structure((0,) * len(outputs))
    call = ModuleCallEntry("", ModuleCallSignature([], [], arguments, results))
    return ExportedProgram(source.graph_module, graph, signature, {}, source.range_constraints, [call])
