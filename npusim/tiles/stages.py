"""An op as a pipeline of stages, each of which runs on one engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from npusim.ir import Op, Value
from npusim.ir.traits import is_matrix
from npusim.ops.tiling import SUMMED, Tiling


@dataclass(frozen=True, eq=False)
class Stage:
    """Primitives that one instruction runs. What passes between them stays in registers."""

    name: str
    engine: str
    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dims: frozenset[str]


class Pipeline:
    """The stages of an op: what prepares each operand of a sum, the sum, and all that follows.

    Values that need a buffer are named `in0`, ... for operands, `out0`, ... for results, and
    `t0`, ... for those that pass from one stage to another.
    """

    def __init__(self, op: Op) -> None:
        self.tiling = Tiling(op)
        graph = self.tiling.graph
        self.operands, self.results = tuple(graph.inputs.values()), tuple(graph.outputs.values())
        self.capacities = {name: int(extent) for name, extent in graph.extents.items()}
        self.stages: dict[str, Stage] = {}
        for ops in self._groups():
            self._add_stage(ops)
        names = {value: name for name, value in graph.outputs.items()}
        made = [value for stage in self.stages.values() for value in stage.outputs]
        names |= {
            value: f"t{index}"
            for index, value in enumerate(x for x in made if x not in graph.outputs.values())
        }
        for value in made:
            value.name = names[value]
        used = {value for stage in self.stages.values() for value in stage.inputs}
        self.values = {value.name: value for value in (*(x for x in self.operands if x in used), *made)}
        self.tileable = all(x.producer for x in self.results) and len(set(self.results)) == len(self.results)
        """False if a result is merely an operand, a constant or another result."""

    def filled_by(self, value: Value) -> frozenset[str]:
        """The dimensions at each of whose tiles a value's buffer gets a new tile."""
        own = self.tiling.dims_of(value)
        stage = next((stage for stage in self.stages.values() if value in stage.outputs), None)
        return own | (stage.dims - {SUMMED}) if stage else own

    def _groups(self) -> Iterable[Sequence[Op]]:
        tiling, left = self.tiling, list(self.tiling.graph.ops)

        def take(wanted: set[Op | None]) -> list[Op]:
            """Remove the wanted ops from those left, with all that they need."""
            for op in reversed(left):
                if op in wanted:
                    wanted.update(operand.producer for operand in op.operands)
            taken = [op for op in left if op in wanted]
            left[:] = [op for op in left if op not in wanted]
            return taken

        groups = []
        for op in tiling.matrix_ops:
            groups += [take({operand.producer}) for operand in op.operands]
            groups.append(take({op}))
        if tiling.accumulator and not tiling.matrix_ops:
            groups.append(take({tiling.anchor}))
        return filter(None, [*groups, left])

    def _add_stage(self, ops: Sequence[Op]) -> None:
        graph, inside = self.tiling.graph, set(ops)
        inputs = [x for op in ops for x in op.operands if x.producer not in inside and x.recipe is None]
        outputs = [
            result
            for op in ops
            for result in op.results
            if result in self.results or not inside.issuperset(graph.users.get(result, ()))
        ]
        engine = "matrix" if is_matrix(ops[0]) else "vector"
        name = base = ops[0].kind if engine == "matrix" else "vector"
        while name in self.stages:
            name = f"{base}{int(name[len(base) :] or 1) + 1}"
        dims = frozenset().union(
            *map(self.tiling.dims_of, (*(x for op in ops for x in op.operands), *outputs))
        )
        self.stages[name] = Stage(
            name, engine, tuple(ops), tuple(dict.fromkeys(inputs)), tuple(outputs), dims
        )
