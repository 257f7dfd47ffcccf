"""The example that docs/timing.md works by hand."""

from pathlib import Path

from npusim.ir import F16, Builder, Source, TensorType
from npusim.schedule import schedule
from npusim.target import load_target
from npusim.timing import time_program

SAMPLES = Path(__file__).parents[1] / "samples"
PINS = {"fc": {"tile": {"m": 64, "n": 16, "k": 64}, "buffers": 2}}


def toy(**overrides):
    """Keys are written with `__` for the dot."""
    return load_target(SAMPLES / "toy.toml", {key.replace("__", "."): x for key, x in overrides.items()})


def weights(b, shape, element=F16):
    """A constant that cannot be read, since no estimate may need it."""
    return b.constant(Source(TensorType(shape, element), None))


def linear(m=64, n=32, k=64, element=F16, held=None):
    b = Builder()
    x, w = b.input("x", (m, k), element), weights(b, (n, k), held or element)
    with b.at("fc"):
        return b.build({"y": b.matmul(x, w, transpose_b=True)})


def estimate(graph, target, pins=None, extents=None):
    return time_program(schedule(graph, target, pins), extents)
