"""Pools, and the convolutions that are not matrix products."""
