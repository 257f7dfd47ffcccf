"""The order of the passes, and `lower`, which runs them."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from npusim.errors import NpusimError, suggest
from npusim.ir import Graph
from npusim.ir.decoders import DecoderGraph
from npusim.ir.rewrite import SHARING, Stats
from npusim.passes.base import Context, Pass, some_of
from npusim.passes.fusion.fuse import FUSE
from npusim.passes.groupwise.quantise import QUANTISE
from npusim.passes.groupwise.split import SPLIT
from npusim.passes.integer.fixed_point import FIXED_POINT
from npusim.passes.integer.products import INTEGER
from npusim.passes.integer.qdq import QDQ
from npusim.passes.integer.static import STATIC
from npusim.passes.legalise.decompose import DECOMPOSE
from npusim.passes.legalise.ops import LEGALISE
from npusim.passes.legalise.types import TYPES
from npusim.passes.options import Options
from npusim.passes.plugins import Plugin, guarded, load_plugins
from npusim.passes.precision.amp import AMP
from npusim.passes.precision.decoders import with_decoder_types
from npusim.passes.recognise import RECOGNISE
from npusim.passes.simplify import SIMPLIFY
from npusim.target import Target
from npusim.target.stacks import for_graph

PIPELINE = (
    SIMPLIFY,
    QDQ,
    RECOGNISE,
    STATIC,
    FIXED_POINT,
    QUANTISE,
    INTEGER,
    AMP,
    TYPES,
    SPLIT,
    LEGALISE,
    FUSE,
)
ON_REQUEST = (DECOMPOSE,)

_NEEDS = {"weights": "quantise", "activations": "quantise", "amp": "amp", "amp_lists": "amp"}
_STATIC_NEEDS = {"weights": "static", "activations": "static"}


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    changes: tuple[str, ...]
    """Each way in which the graph's precision or placement now differs from the model's."""
    stats: Mapping[str, Stats]
    """What the rules of each pass did."""
    stack: str = ""
    """The target's software for which it was lowered."""


class PassRun:
    """A pass as one call of `lower` ran it. Calling it runs the pass on another graph, in the same way."""

    def __init__(self, ran: Pass, context: Context, plugin: Plugin) -> None:
        self.name, self.lossy, self.fired = ran.name, ran.lossy, context.stats.fired
        self.errors = {rule.name: rule.error for rule in ran.rules if rule.error}
        self._pass, self._context, self._plugin = ran, context, plugin

    def __call__(self, graph: Graph) -> Graph:
        with self._plugin.scope():
            return self._pass.run(graph, Context(self._context.target, self._context.options))


Observer = Callable[[PassRun, Graph, Graph], None]


def lower(
    graph: Graph,
    target: Target,
    options: Options | None = None,
    observe: Observer | None = None,
    partial: bool = False,
) -> Lowered:
    """Turns a graph into one that the target can run. `observe` sees each pass with its input and output.

    If the chosen passes leave out `legalise`, the result is still held to the target, unless `partial`.
    """
    target = for_graph(target, graph)
    graph, options = with_decoder_types(graph, target, options or Options())
    plugin = load_plugins(options.plugins)
    record = Context(target, options)
    for note in graph.notes if isinstance(graph, DecoderGraph) else ():
        record.note(note)
    stats: dict[str, Stats] = {}
    for each in _chosen(options, plugin.passes):
        context = Context(target, options, stats.setdefault(each.name, Stats()), record.changes)
        with plugin.scope(), _collector_paused():
            before, graph = graph, each.run(graph, context)
        if observe:
            observe(PassRun(each, context, plugin), before, graph)
    if LEGALISE.name not in stats and not partial:
        with plugin.scope():
            _audit(graph, record)
    changes = (f"{change} ({some_of(ops)})" if ops else change for change, ops in record.changes.items())
    return Lowered(graph, tuple(changes), stats, target.stack.name)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A pass makes many objects that stay alive, and searching them for garbage takes a third of its time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def _audit(graph: Graph, record: Context) -> None:
    """Refuses in a graph that is not legalised what `legalise` would refuse, and notes what it would change."""
    trial = Context(record.target, record.options)
    LEGALISE.run(graph, trial)
    for change, ops in trial.changes.items():
        record.changes[f"timed as written, without the pass 'legalise', in which {change}"] = ops


def _with_plugins(added: Sequence[Pass]) -> list[Pass]:
    """The pipeline with each added pass in its place. Those with the same place keep their order."""
    order = list(PIPELINE)
    for each in added:
        names = [known.name for known in order]
        if each.name in (*names, *(known.name for known in ON_REQUEST)):
            raise NpusimError(f"there are two passes named '{each.name}'; rename the plugin's pass or file")
        if each.after not in names:
            raise NpusimError(
                f"'{each.name}' is to follow the unknown pass '{each.after}'; {suggest(each.after, names)}"
            )
        place = names.index(each.after) + 1
        while place < len(order) and order[place] not in PIPELINE:
            place += 1
        order.insert(place, guarded(each))
    return order


def _chosen(options: Options, added: Sequence[Pass]) -> list[Pass]:
    order = _with_plugins(added)
    known = {each.name: each for each in (*order, *ON_REQUEST)}
    switches = {SHARING, *known, *(rule.name for each in known.values() for rule in each.rules)}
    for name in options.disable:
        if name not in switches:
            raise NpusimError(f"there is no rule or pass '{name}' to disable; {suggest(name, switches)}")
    for name in options.passes or ():
        if name not in known:
            raise NpusimError(f"unknown pass '{name}'; {suggest(name, known)}")
    names = [each.name for each in order] if options.passes is None else options.passes
    names = [name for name in names if name not in options.disable]
    for option, name in (_NEEDS | (_STATIC_NEEDS if options.static else {})).items():
        if getattr(options, option) and name not in names:
            raise NpusimError(
                f"--{option.replace('_', '-')} takes effect in the pass '{name}'; run that pass, or drop the option"
            )
    return [known[name] for name in names]
