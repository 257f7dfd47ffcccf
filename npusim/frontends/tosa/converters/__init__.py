"""The converter of each operator. Importing a module declares its converters."""

from npusim.frontends.tosa.converters import (  # noqa: F401
    control,
    conversions,
    elementwise,
    movement,
    pools,
    products,
    reductions,
    resize,
    shapes,
    spectra,
)
