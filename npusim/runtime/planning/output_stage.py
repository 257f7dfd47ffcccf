"""Finds the requantiser that a product's tiles can run themselves, and makes its table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npusim.ir import Array, Value
from npusim.kernels.elementwise.chains import REQUANTISERS
from npusim.kernels.elementwise.terms import Term
from npusim.kernels.matrix import output_stage
from npusim.kernels.memory import aligned_empty
from npusim.runtime.planning.selection import Choice

_BEYOND = 128  # columns that a tile may read past the last


class Requantiser(NamedTuple):
    choice: Choice
    chain: Term
    parameters: Sequence[Value]
    columns: int

    @staticmethod
    def find(sums: Value, choices: Sequence[Choice], axis: int) -> "Requantiser | None":
        """It is the only reader of the sums, and its parameters depend on nothing but the column."""
        match [choice for choice in choices if sums in choice.operands]:
            case [Choice(_, Term() as chain, (first, *parameters)) as choice] if chain in REQUANTISERS:
                if first is sums and all(is_by_column(x, axis - sums.rank) for x in parameters):
                    return Requantiser(choice, chain, parameters, sums.type.capacity[axis])
        return None

    @property
    def pitch(self) -> int:
        return 4 * (self.columns + _BEYOND) + 63 & -64 | 64

    def table(self) -> Array:
        rows = aligned_empty((output_stage.ESTIMATE_ROWS + len(self.parameters)) * self.pitch)
        for row, x in zip(rows.reshape(-1, self.pitch)[output_stage.ESTIMATE_ROWS :], self.parameters):
            values = spread(x, self.columns)
            row[: values.nbytes] = values.view(np.uint8)
        output_stage.draw_lines(self.chain).run(1, table=(rows.ctypes.data, self.pitch), columns=len(values))
        return rows


def is_by_column(x: Value, axis: int) -> bool:
    """Whether this is a constant that varies along one axis at most, which counts from the end."""
    return x.recipe is not None and x.type.size in (1, x.shape[axis] if -axis <= x.rank else 1)


def spread(x: Value, columns: int) -> Array:
    """Such a constant for each column, and for those that a tile reads past the last."""
    assert x.recipe
    values = aligned_empty(columns + _BEYOND & -16, x.dtype.numpy)
    values[:columns] = x.recipe.array().ravel()
    values[columns:] = values[columns - 1]
    return values
