"""How a kernel is written, compiled and cached."""
