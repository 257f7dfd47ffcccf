"""Derived error bounds: for each element of a result, the interval in which a correct kernel must land."""

from npusim.ops.bounds.arithmetic import ALGEBRA, DEVICE, Arithmetic, roundoff
from npusim.ops.bounds.interval import Bound, real
from npusim.ops.bounds.walk import enclose, enclose_op

__all__ = ["ALGEBRA", "DEVICE", "Arithmetic", "Bound", "enclose", "enclose_op", "real", "roundoff"]
