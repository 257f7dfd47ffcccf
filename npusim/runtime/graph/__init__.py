"""Rewrites a graph for the host. No bit changes, and no cycle."""
