"""Values, ops and graphs. Once built they do not change, so graphs may share their parts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from npusim.display import Displayed
from npusim.errors import MissingWeights
from npusim.ir.recipes import Recipe
from npusim.ir.types import Array, DType, Extent, Shape, TensorType

SMALL = 1024  # elements: passes may read a constant of up to this size


@dataclass(eq=False, slots=True)
class Value:
    """An input, a constant (it has a recipe) or the result of an op (it has a producer)."""

    type: TensorType
    name: str
    producer: "Op | None" = None
    recipe: Recipe | None = None

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def small(self) -> Array | None:
        """The values of a small plain constant whose file is at hand, or None for anything else."""
        if self.recipe is None or self.type.quantised or self.type.size > SMALL:
            return None
        try:
            return self.recipe.array()
        except MissingWeights:
            return None


@dataclass(eq=False, slots=True)
class Op:
    """One operation. `attrs` holds every attribute of its kind, with axes counted from 0."""

    kind: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attrs: Mapping[str, Any]
    name: str  # unique in its graph
    sources: tuple[str, ...]  # the nodes of the user's model that it stands for
    host: bool = False  # runs on the host because the target cannot run it

    def __repr__(self) -> str:
        return f"{self.kind} '{self.name}'"

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def label(self) -> str:
        """The kind, or for a fused op the kinds in its body, as in `matmul+add+gelu`."""
        if self.kind == "fused":
            return "+".join(op.label for op in self.attrs["body"].ops)
        return self.kind


@dataclass(frozen=True, eq=False)
class Graph(Displayed):
    """Ops in an order in which they can run. `states` pairs inputs with the outputs that update them."""

    inputs: Mapping[str, Value]
    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]
    states: Mapping[str, str] = field(default_factory=dict)
    scales: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """The scale and zero point that a model's file states for integer tensors, by name. They change no value."""

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {value.type}" for name, value in side.items())
            for side in (self.inputs, self.outputs)
        )
        return f"<Graph of {len(self.ops)} ops: ({inputs}) -> ({outputs})>"

    def __str__(self) -> str:
        from npusim.ir.text import to_text

        return to_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    @cached_property
    def users(self) -> Mapping[Value, list[Op]]:
        """The ops that read each value, once for each operand. Being an output is not a use."""
        users = defaultdict(list)
        for op in self.ops:
            for operand in op.operands:
                users[operand].append(op)
        return users

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        """In order of first use, without those in the bodies of fused ops."""
        used = [*(operand for op in self.ops for operand in op.operands), *self.outputs.values()]
        return tuple(dict.fromkeys(value for value in used if value.recipe is not None))

    @cached_property
    def extents(self) -> Mapping[str, Extent]:
        """Every extent that the graph depends on, by name."""
        sizes = [size for value in (*self.inputs.values(), *self.constants) for size in value.shape]
        for op in self.ops:
            for attr in op.attrs.values():
                if isinstance(attr, Graph):
                    sizes += attr.extents.values()
                else:
                    sizes += attr if isinstance(attr, tuple) else (attr,)
        return {size.name: size for size in sizes if isinstance(size, Extent)}
