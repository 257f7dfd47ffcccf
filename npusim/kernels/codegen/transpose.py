"""Transposes in registers."""

from npusim.kernels.codegen.emitter import Ptr
from npusim.kernels.codegen.vector import Val


def transpose(rows: list[Val]) -> list[Val]:
    """The columns of n vectors of n 32-bit lanes, for n of 4, 8 or 16.

    Squares of four are turned within 128 bits, where shuffles are cheap, and then moved whole.
    """
    lanes = len(rows)
    rows = _exchange(rows, 1, _interleave(lanes, 1, 0), _interleave(lanes, 1, 2))
    rows = _exchange(rows, 2, _interleave(lanes, 2, 0), _interleave(lanes, 2, 2))
    rows = [rows[i & ~3 | (0, 2, 1, 3)[i & 3]] for i in range(lanes)]
    for width in (4, 8)[: lanes // 8]:
        low = [i - width + lanes if i & width else i for i in range(lanes)]
        rows = _exchange(rows, width, low, [i + width for i in low])
    return rows


def load_transposed(starts: list[Ptr], count: int) -> list[Val]:
    """`count` vectors, where lane j of vector i is `starts[j][i]`.

    The loads lay squares side by side, so no shuffle crosses 16 bytes if `count` elements fit in them.
    """
    lanes, half = len(starts), count // 2
    rows = [joined([start.load(count) for start in starts[i::count]]) for i in range(count)]
    low = [lane - lane % count + lane % count // 2 + lane % 2 * lanes for lane in range(lanes)]
    for _ in range(half.bit_length()):
        rows = [
            rows[i // 2].shuffle((lane + i % 2 * half for lane in low), rows[i // 2 + half])
            for i in range(count)
        ]
    return rows


def joined(vectors: list[Val]) -> Val:
    """The lanes of all these vectors. The last is repeated until their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    low, high = joined(vectors[:half]), joined([*vectors, *vectors[-1:] * half][half : 2 * half])
    return low.shuffle(range(2 * low.lanes), high)


def _interleave(lanes: int, width: int, first: int) -> list[int]:
    """From every four lanes of two vectors, two that begin at `first`, alternating in runs of `width`."""
    pattern = (0, lanes, 1, lanes + 1) if width == 1 else (0, 1, lanes, lanes + 1)
    return [four + first + step for four in range(0, lanes, 4) for step in pattern]


def _exchange(rows: list[Val], distance: int, low: list[int], high: list[int]) -> list[Val]:
    """Each two rows that are `distance` apart become their `low` and their `high` shuffle."""
    return [
        rows[i & ~distance].shuffle(high if i & distance else low, rows[i | distance])
        for i in range(len(rows))
    ]
