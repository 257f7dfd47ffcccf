"""The plan of a run: where each value lies, and the kernel calls that make it."""
