"""Groupwise weights and dynamically quantised activations."""
