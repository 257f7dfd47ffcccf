"""Turns each op into kernel calls."""
