"""Assertions for pytest. Hypothesis strategies for graphs are in `npusim.testing.strategies`."""

from npusim.testing.assertions import assert_agrees, assert_same_values, assert_verified, assert_within_bound

__all__ = ["assert_agrees", "assert_same_values", "assert_verified", "assert_within_bound"]
