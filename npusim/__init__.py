"""Run a model on an NPU that you do not have."""
