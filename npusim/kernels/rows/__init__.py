"""Kernels that work along one axis: reductions, norms, sorting, gather and scatter."""
