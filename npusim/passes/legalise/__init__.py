"""Holding a graph to the types, formats and ops that its target lists."""
