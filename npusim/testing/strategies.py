"""Hypothesis strategies for small, valid graphs."""

from collections.abc import Iterable

from hypothesis import strategies as st

from npusim.errors import NpusimError, suggest
from npusim.ir import DType, Graph
from npusim.testing import composite_moves, fixed_point_moves  # noqa: F401
from npusim.testing.drawing import Drawing, formats, shapes
from npusim.testing.moves import MOVES

__all__ = ["KINDS", "formats", "graphs", "shapes"]

KINDS = tuple(MOVES)


@st.composite
def graphs(
    draw: st.DrawFn,
    kinds: Iterable[str] = KINDS,
    dtypes: Iterable[DType | str] = tuple(DType),
    max_ops: int = 5,
    max_size: int = 37,
) -> Graph:
    """Graphs of up to `max_ops` drawn ops, each with the casts, views, inputs and constants that it needs.

    `kinds` are op kinds, or `spelled` for a composite written out in primitives. Tensors take the `dtypes`
    where their op allows. `npusim.ops.samples.sample_inputs` gives valid inputs.
    """
    kinds = tuple(kinds)
    for kind in kinds:
        if kind not in MOVES:
            raise NpusimError(f"graphs cannot draw '{kind}'; {suggest(kind, MOVES)}")
    drawing = Drawing(draw, tuple(map(DType, dtypes)), max_size)
    for _ in range(drawing.integer(1, max_ops)):
        drawing.values.append(MOVES[drawing.choice(kinds)](drawing))
    read = {operand for op in drawing.b.ops for operand in op.operands}
    ends = [value for value in drawing.values if value not in read]
    return drawing.b.build({f"y{index}": value for index, value in enumerate(dict.fromkeys(ends))})
