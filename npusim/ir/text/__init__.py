"""The IR as text in MLIR's generic syntax, with its weights in a safetensors file beside it."""

from npusim.ir.text.printer import save, to_text
from npusim.ir.text.reader import from_text, load_text

__all__ = ["from_text", "load_text", "save", "to_text"]
