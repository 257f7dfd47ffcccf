"""A graph made ready to run on this host."""

from collections import Counter
from collections.abc import Callable, Mapping
from copy import deepcopy
from numbers import Integral
from operator import is_
from threading import Lock
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from npusim.errors import NpusimError
from npusim.forking import delaying_forks
from npusim.ir import Array, Data, Extent, Extents, Graph, resolve_extents
from npusim.kernels.isa import host
from npusim.runtime.execution.image import Image, Workspace
from npusim.runtime.execution.team import MAX_THREADS
from npusim.runtime.graph.flatten import flatten
from npusim.runtime.planner import make_plan
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.weights import Progress, make_weights
from npusim.runtime.ports import Port, as_dict, check_input_names

Call = Callable[[Mapping[str, Any], int | None, Extents], dict[str, Any]]


class StepTime(NamedTuple):
    op: str
    kernel: str
    seconds: float


class Executable:
    """Runs any verified graph. Several threads may call it at once.

    An input with an extent may have any size from that extent to its capacity, and an output holds just its
    valid entries. A state is updated in place and returned whole; it is copied first only if it is read-only,
    strided, not of its full type, or given twice.
    """

    def __init__(self, graph: Graph, *, fold: bool = True) -> None:
        """`fold` works out once whatever depends on constants alone."""
        self.graph, self._fold = graph, fold
        self._image: Image | None = None
        self._preparing = Lock()
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self.graph,)

    def prepare(self, threads: int | None = None, progress: Progress | None = None) -> Image:
        """Plans the graph, loads its kernels and makes its weights. The first run does this if need be."""
        with delaying_forks(), self._preparing:
            self._image = self._image or self._link(_checked_threads(threads), progress)
        return self._image

    def run(
        self, inputs: Mapping[str, Any], threads: int | None = None, extents: Extents = None
    ) -> dict[str, Any]:
        """The outputs, by name and in the graph's order. They share no memory with any other run."""
        image = self._image or self.prepare(threads)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(image)
        outputs = self._run(workspace, inputs, threads, extents)
        self._idle.append(workspace)  # One that was stopped midway is never used again.
        return outputs

    def holding(self, states: Mapping[str, Data]) -> Call:
        """`run` for a loop that always gives these states, which are then checked once and updated in place.

        The function takes and gives all but the states. It serves one thread, and only until it raises.
        """
        workspace, sizes = Workspace(self.prepare()), resolve_extents(self.graph, None)
        for port, name, _, places in self._states:
            workspace.held += _point(workspace.cells, places, port.accept(states[name], sizes))
        return lambda inputs, threads, extents: self._call(workspace, inputs, threads, extents, {})

    def profile(
        self, inputs: Mapping[str, Any], threads: int | None = None, extents: Extents = None, runs: int = 5
    ) -> list[StepTime]:
        """The host's time in each step: the least over several runs."""
        image = self.prepare(threads)
        workspace, totals = Workspace(image, timed=True), [[0] * len(image.names)]
        for _ in range(runs):
            self._run(workspace, inputs, threads, extents)
            totals.append(workspace.times())
        least = np.diff(totals, axis=0).min(axis=0)
        return [StepTime(*names, time * 1e-9) for names, time in zip(image.names, least.tolist())]

    def _link(self, threads: int, progress: Progress | None) -> Image:
        graph = self.graph
        updates = set(graph.states.values())
        inputs = [Port(name, value.type, name in graph.states) for name, value in graph.inputs.items()]
        outputs = [Port(name, value.type) for name, value in graph.outputs.items() if name not in updates]
        evaluate = _evaluate if self._fold else None
        plan = make_plan(Plan(flatten(graph, evaluate), evaluate), inputs, outputs)
        for slot, address in zip(plan.weights.values(), make_weights(list(plan.weights), threads, progress)):
            slot.value = address
        image = Image(
            plan, [*plan.extents.values(), *(slot for port in inputs + outputs for slot in port.slots)]
        )
        self._weights, self._ordered = list(plan.weights), plan.ordered
        self._extents = [(name, image.slots[slot]) for name, slot in plan.extents.items()]
        places = {port: [image.slots[slot] for slot in port.slots] for port in inputs + outputs}
        self._states = [(p, p.name, graph.states[p.name], places[p]) for p in inputs if p.is_state]
        self._inputs, self._outputs = (
            [(p, p.name, *p.layouts[0], places[p]) for p in side if not p.is_state]
            for side in (inputs, outputs)
        )
        return image

    def _run(
        self, workspace: Workspace, inputs: Mapping[str, Any], threads: int | None, extents: Extents
    ) -> dict[str, Any]:
        # A small graph runs in a microsecond, so the common cases here make no calls that they can avoid.
        cells, graph = workspace.cells, self.graph
        if type(inputs) is not dict:
            inputs = as_dict(inputs)
        if inputs.keys() != graph.inputs.keys():
            check_input_names(inputs, graph)
        if graph.states and len(set(map(id, inputs.values()))) < len(inputs):
            inputs = _unshared(inputs, graph)
        outputs: dict[str, Any] = dict.fromkeys(graph.outputs)
        sizes = None  # Only a state that is new to the workspace needs them.
        for port, name, update, places in self._states:
            state = outputs[update] = inputs[name]
            known = workspace.states.get(name)
            if known is None or known() is not state or state is None:
                sizes = sizes or resolve_extents(graph, extents)
                arrays = _point(cells, places, port.accept(state, sizes))
                if not all(map(is_, arrays, getattr(state, "arrays", [state]))):
                    outputs[update] = port.type.from_parts(arrays)
                # NumPy does not resize an array that has a weak reference, so the checks go on holding.
                workspace.states[name] = ref(outputs[update])
        return self._call(workspace, inputs, threads, extents, outputs)

    def _call(
        self,
        workspace: Workspace,
        inputs: Mapping[str, Any],
        threads: int | None,
        extents: Extents,
        outputs: dict[str, Any],
    ) -> dict[str, Any]:
        """Runs a workspace that has its states already."""
        cells = workspace.cells
        if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
            threads = _checked_threads(threads)
        sizes = self._bind_extents(cells, extents) if extents or self._extents else {}
        held: list[Any] = []  # Keeps alive every array that a cell points to.
        for port, name, shape, dtype, places in self._inputs:
            given = inputs[name]
            if (
                type(given) is np.ndarray
                and given.dtype is dtype
                and given.shape == shape
                and port.is_plain
                and given.flags.c_contiguous
            ):
                cells[places[0]] = id(given)
                held.append(given)
            else:
                held.append(_point(cells, places, port.accept(given, sizes)))
        for port, name, shape, dtype, places in self._outputs:
            if port.is_simple:
                outputs[name] = array = np.empty(shape, dtype)
                cells[places[0]] = id(array)
            else:
                arrays = [np.empty(*layout) for layout in port.layouts]
                held.append(_point(cells, places, arrays))
                outputs[name] = port.present(arrays, sizes)
        workspace.run(threads)
        return outputs

    def _bind_extents(self, cells: memoryview, given: Extents) -> dict[str, int]:
        sizes = resolve_extents(self.graph, given)
        for name, cell in self._extents:
            cells[cell] = sizes[name]
        for (new, cache), op in self._ordered.items():
            new, cache = (sizes[size.name] if isinstance(size, Extent) else size for size in (new, cache))
            if new > cache:
                raise NpusimError(f"{op}: {new} new entries do not fit a cache of {cache} valid ones")
        return sizes


def _point(cells: memoryview, places: list[int], arrays: list[Array]) -> list[Array]:
    for place, array in zip(places, arrays):
        cells[place] = id(array)
    return arrays


def _unshared(inputs: Mapping[str, Any], graph: Graph) -> dict[str, Any]:
    """Copies each state that was also given under another name, since it is about to be overwritten."""
    uses = Counter(map(id, inputs.values()))
    return {
        name: deepcopy(x) if name in graph.states and uses[id(x)] > 1 else x for name, x in inputs.items()
    }


def _evaluate(constant: Graph) -> Data:
    (data,) = Executable(constant, fold=False).run({}, threads=1).values()
    return data  # type: ignore[no-any-return]


def _checked_threads(threads: int | None) -> int:
    if threads is None:
        return min(host.cores(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise NpusimError(f"threads is {threads!r}, but must be a whole number from 1 to {MAX_THREADS}")
    return int(threads)
