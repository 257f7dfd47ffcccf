"""The first index of the greatest or the least element along an axis. A NaN beats every number."""

from npusim.kernels.codegen.emitter import Emitter, Index, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Share, Walk, covering, first_that_holds
from npusim.kernels.codegen.vector import F32, I32, KINDS, Val
from npusim.kernels.elementwise.operations import maximum
from npusim.kernels.rows.reductions import folded


class _Leaders:
    """The best element so far in each lane, and where it was. With `flip` -1, the order is reversed."""

    def __init__(self, x: Ptr, lanes: int, flip: Val) -> None:
        e = x.emitter
        self._x, self._lanes, self._flip = x, lanes, flip.to(I32 if x.kind == F32 else x.kind)
        self.best, self.place = e.var(self._load(0)), e.var(e.const(0, I32, lanes))

    def _load(self, offset: Index) -> Val:
        values = (self._x + offset).load(self._lanes)
        if values.kind == F32:
            return (values.bitcast(I32) ^ self._flip << 31).bitcast(F32)
        return values ^ self._flip

    def meet(self, offset: Val, place: Val) -> None:
        values = self._load(offset)
        better = ~(values <= self.best) & self.best.eq(self.best)
        self.best.set(better.select(values, self.best))
        self.place.set(better.select(place.to(I32), self.place))


@variants(dtype=("f32", "i32", "i64"))
def first_extreme(dtype: str) -> Kernel:
    """The nest walks the input and the i32 result. Entries of the axis lie `stride` elements apart.

    With one column they are contiguous. Otherwise the columns are.
    """
    kind = KINDS[dtype]

    @emitted
    def kernel(e: Emitter, rows: Walk, columns: Share, length: Val, stride: Val, flip: Val) -> None:
        band, (left, right) = columns.innermost(e.chunk)
        widths = 2 * e.lanes, 4

        def along_row(x: Ptr, out: Ptr, lanes: int) -> None:
            leaders = _Leaders(x, lanes, flip)
            for start in covering(e, length, lanes):
                leaders.meet(start, start)
            best = leaders.best.get()
            found = best.eq(folded(best, maximum)) | best.ne(best)
            out[0] = found.select(leaders.place + e.iota(lanes), length.to(I32)).reduce(Val.min)

        def down_columns(x: Ptr, out: Ptr, lanes: int) -> None:
            for column in covering(e, right - left, lanes):
                leaders = _Leaders(x + column, lanes, flip)
                for i in e.range(1, length):
                    leaders.meet(i * stride, i)
                (out + column).store(leaders.place)

        ways = [(right - left >= lanes, (down_columns, lanes)) for lanes in widths]
        ways += [(columns.total.eq(1) & (length >= lanes), (along_row, lanes)) for lanes in widths]
        for way, lanes in first_that_holds(e, ways, (down_columns, 1)):
            for x, out in rows.each(e, 2, band):
                way(e.pointer(x, kind) + left, e.pointer(out, I32) + left, lanes)

    return kernel
