"""An op as a pipeline of stages, each of which runs on one engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npusim.ir import Op, Value
from npusim.ir.traits import is_composite, is_matrix
from npusim.ops.tiling import SUMMED, Tiling
from npusim.tiles.output_stage import epilogue, escaping, needs, takes_whole


@dataclass(frozen=True, eq=False)
class Stage:
    """Primitives that one instruction runs. What passes between them stays in registers."""

    name: str
    engine: str
    """`matrix`, `output` or `vector`. The ops after the first of a `matrix` stage run on the output stage."""
    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dims: frozenset[str]
    lookups: bool
    """Whether the output stage needs its table."""

    @property
    def queue(self) -> str:
        return "vector" if self.engine == "vector" else "matrix"


class Pipeline:
    """The stages of an op: what prepares each operand of a sum, the sum, and all that follows.

    Values that need a buffer are named `in0`, ... for operands, `out0`, ... for results, and
    `t0`, ... for those that pass from one stage to another. `abilities` are the output stage's.
    """

    def __init__(self, op: Op, abilities: frozenset[str] = frozenset()) -> None:
        self.tiling, self.abilities = Tiling(op), abilities
        graph = self.tiling.graph
        self.operands, self.results = tuple(graph.inputs.values()), tuple(graph.outputs.values())
        self.constants = {x for x, operand in zip(self.operands, op.operands) if operand.recipe}
        self.capacities = {name: int(extent) for name, extent in graph.extents.items()}
        self.stages: dict[str, Stage] = {}
        other = (
            "output"
            if "standalone" in abilities and takes_whole(graph, self.constants, abilities)
            else "vector"
        )
        for ops in filter(None, self._groups()):
            self._add_stage(ops, "matrix" if is_matrix(ops[0]) else other)
        self.makers = {value: stage for stage in self.stages.values() for value in stage.outputs}
        self.used = {value for stage in self.stages.values() for value in stage.inputs}
        names = {value: name for name, value in graph.outputs.items()}
        names |= {x: f"t{index}" for index, x in enumerate([x for x in self.makers if x not in names])}
        for value in self.makers:
            value.name = names[value]
        self.values = {x.name: x for x in (*(x for x in self.operands if x in self.used), *self.makers)}
        self.tileable = all(x.producer for x in self.results) and len(set(self.results)) == len(self.results)
        """False if a result is merely an operand, a constant or another result."""

    def filled_by(self, value: Value) -> frozenset[str]:
        """The dimensions at each of whose tiles a value's buffer is filled anew."""
        own = self.tiling.dims_of(value)
        return own | (self.makers[value].dims - {SUMMED}) if value in self.makers else own

    def holds_sums(self, value: Value) -> bool:
        """Whether a value's buffer holds the unfinished sums from one tile along `k` to the next."""
        stage = self.makers.get(value)
        return bool(stage and self.tiling.accumulator and self.tiling.anchor in stage.ops)

    def _groups(self) -> Iterator[Sequence[Op]]:
        tiling, left = self.tiling, list(self.tiling.graph.ops)

        def take(wanted: set[Op | None]) -> list[Op]:
            """Remove the wanted ops from those left, with all that they need."""
            for op in reversed(left):
                if op in wanted:
                    wanted.update(operand.producer for operand in op.operands)
            taken = [op for op in left if op in wanted]
            left[:] = [op for op in left if op not in wanted]
            return taken

        for op in tiling.matrix_ops:
            yield from (take({operand.producer}) for operand in op.operands)
            product = take({op})
            if op is tiling.matrix_ops[-1] and not is_composite(op):
                product += take({*epilogue(tiling, op, left, self.constants, self.abilities)})
            yield product
        if tiling.accumulator and not tiling.matrix_ops:
            yield take({tiling.anchor})
        yield left

    def _add_stage(self, ops: Sequence[Op], engine: str) -> None:
        inside, outputs = set(ops), escaping(self.tiling.graph, ops)
        operands = [x for op in ops for x in op.operands]
        inputs = [x for x in operands if x.producer not in inside and x.recipe is None]
        name = base = ops[0].kind + "+output" * (len(ops) > 1) if engine == "matrix" else engine
        while name in self.stages:
            name = f"{base}{int(name[len(base) :] or 1) + 1}"
        dims = frozenset().union(*map(self.tiling.dims_of, (*operands, *outputs)))
        behind = {"matrix": ops[1:], "output": ops, "vector": ()}[engine]
        lookups = "table" in needs(behind, outputs[0], self.constants)
        self.stages[name] = Stage(
            name, engine, tuple(ops), tuple(dict.fromkeys(inputs)), tuple(outputs), dims, lookups
        )
