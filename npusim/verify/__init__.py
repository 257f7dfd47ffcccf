"""Checks each pass and each kernel of a lowering, or someone else's lowering, and says what broke it."""

from npusim.verify.checker import Check, verify
from npusim.verify.reduce import Reduced
from npusim.verify.verdict import Fault, Layer, Loss, Overflow, Verdict

__all__ = ["Check", "Fault", "Layer", "Loss", "Overflow", "Reduced", "Verdict", "verify"]
