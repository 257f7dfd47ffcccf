"""Passes, rules, ops and converters from a user's Python file."""

import runpy
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.files import note_input, spell_name
from npusim.ir import Graph, OpDef, verify_graph
from npusim.ir.registry import op_scope
from npusim.ir.rewrite import Rule
from npusim.passes.base import Context, Pass, rule_pass

_MODULE = "npusim_plugin"


@dataclass(frozen=True)
class Plugin:
    """Additions to one compile. They leave no trace in any other."""

    passes: Sequence[Pass] = ()
    ops: Mapping[str, OpDef] = field(default_factory=dict)
    converters: Mapping[Any, Any] = field(default_factory=dict)

    def scope(self) -> AbstractContextManager[None]:
        """Inside it, builders and the text reader know the plugin's ops by name, and `load` its converters."""
        return op_scope(dict(self.ops), dict(self.converters))


def load_plugins(plugins: Iterable[str | Path | Plugin]) -> Plugin:
    """Runs each file, and joins what they all declare."""
    passes: list[Pass] = []
    ops: dict[str, OpDef] = {}
    converters: dict[Any, Any] = {}
    for plugin in plugins:
        if isinstance(plugin, Plugin):
            passes += plugin.passes
            ops |= plugin.ops
            converters |= plugin.converters
        else:
            passes += _load(Path(plugin), ops, converters)
    return Plugin(passes, ops, converters)


def _load(path: Path, ops: dict[str, OpDef], converters: dict[Any, Any]) -> list[Pass]:
    """The passes of a file, whose ops and converters join the others. Loose rules form a pass of its name."""
    if not path.is_file():
        raise NpusimError(f"there is no plugin file {path}")
    note_input(path)
    known = dict(ops), dict(converters)
    with op_scope(ops, converters), _blaming(f"the plugin {path}"):
        declared = runpy.run_path(str(path), run_name=_MODULE).values()
    passes = list(dict.fromkeys(each for each in declared if isinstance(each, Pass)))
    taken = {rule for each in passes for rule in each.rules}
    rules = [each for each in declared if isinstance(each, Rule) and each.replace.__module__ == _MODULE]
    if loose := [rule for rule in dict.fromkeys(rules) if rule not in taken]:
        passes.insert(0, rule_pass(spell_name(path.stem), loose))
    if not passes and (ops, converters) == known:
        raise NpusimError(
            f"the plugin {path} declares nothing; decorate a function with @rule, @graph_pass, @composite or @converts"
        )
    return passes


def guarded(foreign: Pass) -> Pass:
    """The same pass, which answers for its own exceptions and for a malformed result."""

    def run(graph: Graph, context: Context) -> Graph:
        with _blaming(f"the pass '{foreign.name}'"):
            result = foreign.run(graph, context)
            if not isinstance(result, Graph):
                raise NpusimError(f"it must return a graph, not {result!r}")
            if result is not graph:
                verify_graph(result)
            if _interface(result) != _interface(graph):
                raise NpusimError(f"it must keep the inputs and outputs, but turns {graph!r} into {result!r}")
        return result

    return replace(foreign, run=run)


def _interface(graph: Graph) -> object:
    sides = [[(name, value.type) for name, value in side.items()] for side in (graph.inputs, graph.outputs)]
    return sides, dict(graph.states)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Turns any exception into a message with the last line of a plugin's file that led to it."""
    try:
        yield
    except Exception as error:
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == _MODULE:
                place = f" at {frame.f_code.co_filename}:{line}"
        problem = str(error) if isinstance(error, NpusimError) else f"{type(error).__name__}: {error}"
        raise NpusimError(f"{what} fails{place}: {problem}") from error
