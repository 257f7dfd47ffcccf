"""Sizes past which input is refused. All lie far above real use."""

MAX_ELEMENTS = 2**44  # of one tensor
MAX_RANK = 32
MAX_NODES = 1_000_000  # of one graph, with functions inlined
MAX_NESTING = 32  # of functions, branches, loops and bracketed attributes
MAX_TEXT_BYTES = 256 * 2**20  # of a file that is read as text
