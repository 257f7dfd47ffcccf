"""The backend of `torch.compile(module, backend="npusim", options={...})`."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npusim.frontends.pytorch import load_program
from npusim.frontends.pytorch.exporting import quiet
from npusim.frontends.pytorch.signature import argument_names
from npusim.frontends.pytorch.tensors import as_array, as_tensor, version
from npusim.program import Program, compile
from npusim.timing.report import Report

_RECORDS: ContextVar[tuple[list[Report], ...]] = ContextVar("records", default=())
_MAX_PROGRAMS = 8  # of one graph, for different shapes


@contextmanager
def record() -> Iterator[list[Report]]:
    """Gives a list that gains the report of each graph that runs inside. A graph break makes two graphs."""
    reports: list[Report] = []
    token = _RECORDS.set((*_RECORDS.get(), reports))
    try:
        yield reports
    finally:
        _RECORDS.reset(token)


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are those of `npusim.compile`, and `threads` and `strict` of a run."""
    return _Compiled(module, dict(options or {}))


def _holding(module: torch.fx.GraphModule, tensors: Mapping[int, Any]) -> torch.fx.GraphModule:
    """A graph that has some of its arguments as parameters. Export takes only those apart into codes and scales."""
    if not tensors:
        return module
    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    nodes = module.graph.find_nodes(op="placeholder")
    for place, tensor in tensors.items():
        name = f"{nodes[place].name}stored"
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        with module.graph.inserting_after(nodes[-1]):
            nodes[place].replace_all_uses_with(module.graph.get_attr(name))
    module.recompile()
    return module


def _without_vmap(module: torch.fx.GraphModule, arguments: Sequence[Any]) -> torch.fx.GraphModule:
    """Scans are captured with `vmap` inside, which export keeps and cannot then translate."""
    if not any(
        "functorch" in (getattr(node.target, "__module__", None) or "") for node in module.graph.nodes
    ):
        return module
    with torch.fx.traceback.preserve_node_meta():
        return make_fx(lambda *given: torch.fx.Interpreter(module).run(*given), tracing_mode="fake")(
            *arguments
        )


class _Lowered(NamedTuple):
    program: Program
    names: list[str]
    """Of the graph's arguments."""
    results: list[Any]
    """The graph's results, of which those that are no tensor have their values already."""
    weights: dict[int, Hashable]
    """The version of each argument that became a constant."""


class _Compiled:
    """Lowers a captured graph when it is called, since its shapes and its weights may differ from call to call."""

    def __init__(self, module: torch.fx.GraphModule, options: dict[str, Any]) -> None:
        self._run = {name: options.pop(name) for name in ("threads", "strict") if name in options}
        self._module, self._options = module, options
        self._lowered: dict[Hashable, _Lowered] = {}
        self._stored = [
            place
            for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        ]

    def __call__(self, *arguments: Any) -> list[Any]:
        key = tuple((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments)
        known = self._lowered.pop(key, None)
        if known is None or any(version(arguments[place]) != then for place, then in known.weights.items()):
            known = self._lower(arguments)
        self._lowered = dict([*self._lowered.items(), (key, known)][-_MAX_PROGRAMS:])

        graph, given = known.program.graph, dict(zip(known.names, arguments))
        result = known.program.run({name: as_array(given[name]) for name in graph.inputs}, **self._run)
        for reports in _RECORDS.get():
            reports.append(result.report)
        for state, update in graph.states.items():
            given[state].detach().copy_(as_tensor(result.outputs[update]))
        tensors = map(as_tensor, result.outputs.values())
        return [next(tensors) if isinstance(x, torch.fx.Node) else x for x in known.results]

    def _lower(self, arguments: Sequence[Any]) -> _Lowered:
        quantised = {at: x for at, x in enumerate(arguments) if is_traceable_wrapper_subclass(x)}
        plain = [None if at in quantised else x for at, x in enumerate(arguments)]
        with quiet(), torch.no_grad():
            module = _without_vmap(_holding(self._module, quantised), plain)
            exported = torch.export.export(module, tuple(plain))
        names, stored = argument_names(exported), [at for at in self._stored if at not in quantised]
        graph = load_program(exported, constants={names[at]: plain[at] for at in stored}, states=True)
        weights = {
            at: version(arguments[at]) for at in (*stored, *quantised) if names[at] not in graph.inputs
        }
        return _Lowered(compile(graph, **self._options), names, exported.graph.output_node().args[0], weights)
