"""A graph in the making, and the operands that can be drawn for its next op."""

from collections.abc import Callable, Sequence
from typing import TypeVar, get_args

import numpy as np
from hypothesis import strategies as st

from npusim.ir import F32, I32, I64, Builder, DType, Shape, TensorType, Value
from npusim.ops.samples import sample
from npusim.quant import Format
from npusim.quant.encodings import ENCODINGS
from npusim.quant.format import ZEROS, ScaleType, ZeroKind

T = TypeVar("T")
Accepts = Callable[[DType], bool]


def floating(dtype: DType) -> bool:
    return dtype.is_float


def integer(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bits > 4


def numeric(dtype: DType) -> bool:
    return dtype.is_float or integer(dtype)


def shapes(min_rank: int = 0, max_rank: int = 4, max_size: int = 37) -> st.SearchStrategy[Shape]:
    """Shapes whose last two axes may be long and ragged."""
    short, long = st.integers(1, 3), st.integers(1, max_size)
    return st.integers(min_rank, max_rank).flatmap(
        lambda rank: st.tuples(*[short] * (rank - 2), *[long] * min(rank, 2))
    )


@st.composite
def formats(draw: st.DrawFn, groups: Sequence[int | None] = (None, 2, 6, 8, 16, 32, 128)) -> Format:
    """Groupwise formats of every kind."""
    row = draw(st.sampled_from(list(ENCODINGS.values())))
    scale: ScaleType = draw(st.sampled_from(get_args(ScaleType)))
    if row.scales:
        return Format(row)
    zero: ZeroKind = draw(st.sampled_from(ZEROS)) if row.affine else "none"
    return Format(row, draw(st.booleans()), draw(st.sampled_from(groups)), scale, zero)


class Drawing:
    def __init__(self, draw: st.DrawFn, dtypes: Sequence[DType], max_size: int) -> None:
        self.draw, self.dtypes, self.max_size = draw, dtypes, max_size
        self.b = Builder()
        self.values: list[Value] = []  # the result of each op drawn so far
        self.rng = np.random.default_rng(self.integer(0, 2**16))

    def choice(self, options: Sequence[T]) -> T:
        return self.draw(st.sampled_from(options))

    def integer(self, least: int, greatest: int) -> int:
        return self.draw(st.integers(least, greatest))

    def flip(self) -> bool:
        return self.draw(st.booleans())

    def size(self) -> int:
        return self.integer(1, self.max_size)

    def axis(self, x: Value) -> int:
        """Negative half of the time."""
        rank = max(x.rank, 1)
        axes: list[int] = [*range(-1, -rank - 1, -1), *range(rank)]
        return self.choice(axes)

    def axes(self, x: Value) -> list[int]:
        return sorted({self.axis(x) % max(x.rank, 1) for _ in range(self.integer(1, 2))})

    def dtype(self, accepts: Accepts) -> DType:
        """One of the wanted dtypes, or any if the op takes none of them."""
        return self.choice(list(filter(accepts, self.dtypes)) or list(filter(accepts, DType)))

    def operand(self, accepts: Accepts = floating, min_rank: int = 0, max_rank: int = 4) -> Value:
        """An earlier result if one fits, mostly the latest, and otherwise a new input."""
        fitting = [
            x
            for x in reversed(self.values)
            if min_rank <= x.rank <= max_rank and x.type.size <= 9 * self.max_size**2
        ]
        if not fitting:
            return self.input(self.draw(shapes(min_rank, max_rank, self.max_size)), self.dtype(accepts))
        x = self.choice(fitting)
        if x.type.quantised:
            x = self.b.convert(x, F32)
        return x if accepts(x.dtype) else self.b.convert(x, self.dtype(accepts))

    def input(self, shape: Shape, element: DType | Format) -> Value:
        return self.b.input(f"x{len(self.b.inputs)}", shape, element)

    def constant(self, shape: Shape, element: DType | Format) -> Value:
        return self.b.constant(sample(TensorType(shape, element), self.rng))

    def tensor(self, shape: Shape, element: DType | Format) -> Value:
        """A constant, an input or an earlier result of this type."""
        type = TensorType(shape, element)
        earlier = [x for x in (*self.values, *self.b.inputs.values()) if x.type == type]
        index = self.integer(0, len(earlier) + 1)
        return (self.constant, self.input)[index](shape, element) if index < 2 else earlier[index - 2]

    def partner(self, x: Value, dtype: DType | None = None) -> Value:
        """A tensor that broadcasts to the shape of `x`."""
        form = self.choice(["same", "row", "scalar", "some"])
        shape = {"same": x.shape, "row": x.shape[-1:], "scalar": ()}.get(form)
        if shape is None:
            shape = tuple(self.choice([size, 1]) for size in x.shape)
        return self.tensor(shape, dtype or x.dtype)

    def indices(self, shape: Shape, size: int) -> Value:
        dtype = self.choice([I32, I64])
        if self.flip():
            return self.input(shape, dtype)
        return self.b.constant(np.asarray(self.rng.integers(-size, size, shape), dtype.numpy))
