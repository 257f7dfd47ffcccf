"""Which chains of ops to run in stripes.

Stripes save the traffic of tensors that are too large to stay on chip. They pay with rows computed twice,
weights fetched again, and more launches. Each op is taken to last as long as its engines or its traffic.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby

from npusim.ir import Graph, Op, Value
from npusim.ir.traits import is_view
from npusim.target import Target
from npusim.target.memories import constant_memory, memories, resident_limits
from npusim.tiles.joins import is_joined
from npusim.tiles.splits import Chain
from npusim.tiles.stripes import ROWS, Rows, Stripes
from npusim.tiles.tensors import TensorLayouts
from npusim.timing.costs import CostModel

_MAX_OPS = 12
_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_FOR_TENSORS = 0.75  # of the scratchpad at most, since buffers need the rest


def find_chains(
    graph: Graph, pinned: Container[Op], model_of: Callable[[Op], CostModel], target: Target
) -> list[Chain]:
    planner = _Planner(graph, model_of, target)
    if not planner.spilled:
        return []
    runs = groupby(graph.ops, key=lambda op: op not in pinned and planner.stripes.windows(op) is not None)
    return [chain for fit, ops in runs if fit for chain in planner.chains(list(ops))]


class _Planner:
    def __init__(self, graph: Graph, model_of: Callable[[Op], CostModel], target: Target) -> None:
        self.model_of, self.target, self.memories = model_of, target, memories(target)
        self.stripes = Stripes(graph, lambda op: model_of(op).pipeline.tiling)
        self.tensors = TensorLayouts(graph, lambda op: is_joined(op, target.policy.concat_in_place))
        limits = resident_limits(target)
        limits["scratchpad"] = (
            min(limits["scratchpad"], _FOR_TENSORS * target.scratchpad.bytes) * target.cores
        )
        self.memory, self.limit = max(limits.items(), key=lambda entry: entry[1])
        self.spilled = set(self._spilled())
        self.computing = cache(self._computing)

    def chains(self, ops: Sequence[Op]) -> list[Chain]:
        """The quickest way to cut a run of ops into chains, and ops that run whole."""
        best: list[tuple[float, list[Chain]]] = [(0, [])]
        for stop, last in enumerate(ops, 1):
            off_chip = {x: 1.0 for x in (*last.operands, last.result) if self._off_chip(x)}
            ways = [(best[-1][0] + self._cycles(last, 1, 1, off_chip), best[-1][1])]
            for start in range(max(0, stop - _MAX_OPS), stop - 1) if self._reads_spilled(last) else ():
                if self.tensors.base(ops[start].result) in self.spilled and not is_view(ops[start]):
                    cycles, chains = best[start]
                    ways += [(cycles + more, [*chains, x]) for more, x in self._striped(ops[start:stop])]
            best.append(min(ways, key=lambda way: way[0]))
        return best[-1][1]

    def _striped(self, ops: Sequence[Op]) -> Iterator[tuple[float, Chain]]:
        """The chain in the fewest stripes that fit, if any do."""
        leaving, height = self.stripes.leaving(ops), ops[-1].result.shape[ROWS]
        inner = [op.result for op in ops if op.result not in leaving and not is_view(op)]
        for step in dict.fromkeys(-(-height // count) for count in _COUNTS if inner and height > 1):
            count = -(-height // step)
            start = (count - 1) // 2 * step
            if (rows := self.stripes.rows(ops, leaving, range(start, start + step))) is None:
                return
            spare = self.limit - self._peak(ops, inner, rows)
            if spare >= 0 and self.stripes.all_rows(ops, step):
                shares = {x: len(part) * height / step / x.shape[ROWS] for x, part in rows.items()}
                outer = {x for op in ops for x in (*op.operands, op.result)} - {*inner}
                outer = {x for x in outer if self.tensors.base(x) not in inner}
                off_chip = {
                    x: shares.get(x, count) for x in outer if self._off_chip(x) or x.type.nbytes > spare
                }
                cycles = sum(
                    self._cycles(op, shares[op.result], count, off_chip) for op in ops if op.result in rows
                )
                yield cycles, Chain(ops[0].name, ops[-1].name, step)
                return

    def _peak(self, ops: Sequence[Op], inner: Sequence[Value], rows: Rows) -> float:
        """The most bytes that one stripe holds at a time."""
        live, peak = dict[Value, float](), 0.0
        for op in reversed(ops):
            for x in map(self.tensors.base, op.operands):
                if x in inner and x in rows:
                    live[x] = x.type.nbytes * len(rows[x]) / x.shape[ROWS]
            peak = max(peak, sum(live.values()))
            live.pop(op.result, None)
        return peak

    def _cycles(self, op: Op, share: float, count: int, off_chip: Mapping[Value, float]) -> float:
        """An op in `count` steps, which together compute `share` of its rows and move so much of each tensor."""
        if is_view(op):
            return 0
        target, moved = self.target, dict.fromkeys(self.memories, 0.0)
        for x in (*op.operands, op.result):
            if x.recipe:
                moved[constant_memory(target)] += x.type.nbytes * count
            elif x in off_chip:
                moved["dram"] += x.type.nbytes * off_chip[x]
            elif not (target.scratchpad.direct and self.memory == "scratchpad"):
                moved[self.memory] += x.type.nbytes * share
        moving = max(
            moved[name] / min(x.bus_rate, x.core_rate * target.cores) for name, x in self.memories.items()
        )
        waiting = self.model_of(op).launch() + target.dma.load_latency_cycles * bool(moved["dram"])
        return max(self.computing(op) * share, moving) + count * waiting

    def _computing(self, op: Op) -> float:
        model = self.model_of(op)
        runs = (model.run(stage, lambda value: value.shape) for stage in model.pipeline.stages.values())
        return max((run.work for run in runs), default=0) / self.target.cores

    def _off_chip(self, value: Value) -> bool:
        base = self.tensors.base(value)
        return base in self.spilled or base in self.tensors.outputs or base not in self.tensors.lifetimes

    def _reads_spilled(self, op: Op) -> bool:
        return not is_view(op) and any(self.tensors.base(x) in self.spilled for x in op.operands)

    def _spilled(self) -> Iterator[Value]:
        """The images that cannot stay on chip beside the other tensors of an op, the largest first."""
        for op in self.tensors.working:
            bases = dict.fromkeys(map(self.tensors.base, (*op.operands, *op.results)))
            held = [x for x in bases if x in self.tensors.lifetimes and x not in self.tensors.outputs]
            held.sort(key=lambda x: x.type.nbytes)
            while sum(x.type.nbytes for x in held) > self.limit:
                if (largest := held.pop()).rank == 4:
                    yield largest
