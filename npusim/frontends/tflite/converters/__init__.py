"""The converter of each builtin op. Importing a module declares its converters."""

from npusim.frontends.tflite.converters import (  # noqa: F401
    activations,
    arithmetic,
    control,
    conversions,
    indexing,
    lstm,
    products,
    recurrent,
    reductions,
    resize,
    shapes,
    softmax,
    spectra,
    windows,
)
