"""Elementwise ops, and the regions that run several of them in one pass over memory."""
