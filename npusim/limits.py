"""Sizes past which input is refused. All lie far above real use. The manual lists them by their comments."""

MAX_ELEMENTS = 2**44  # Elements of one tensor
MAX_RANK = 32  # Axes of one tensor
MAX_NODES = 1_000_000  # Ops of one graph, with functions inlined
MAX_TABLE_ENTRIES = 2**24  # Entries of the index tables of one op, and of all that an import computes
MAX_LOOP_STEPS = 4096  # Steps of a loop that a TFLite import unrolls
MAX_IMPORT_WORK = 2**28  # Elements that an import computes to work out the values that decide shapes
MAX_UNROLLED_NODES = 100_000  # Nodes that an ONNX import reads again because the trips of a loop differ
MAX_NESTING = 32  # Levels of nested functions, branches, loops or brackets
MAX_TEXT_BYTES = 256 * 2**20  # Bytes of a file that is read as text
MAX_LAYERS = 1024  # Layers of a checkpoint
MAX_TOKENS = 2**20  # Tokens of a request to a checkpoint, and sequences in its batch
MAX_TARGET_BYTES = 2**20  # Bytes of a target file
MAX_TILE_TOKENS = 1024  # Tokens of one name at the start of a tile routine, and slots of a buffer
MAX_EVENTS = 2_000_000  # Events that timing plays for one op, with steady loops folded
MAX_UNLIKE_TILES = 100_000  # Unlike tiles of one tile loop: its edges, and rows of a causal mask
MAX_DESIGNS = 100_000  # Designs of one sweep
MAX_TABLE_BYTES = 16 * 2**20  # Bytes of a topology or measurements file
MAX_MEASUREMENTS = 100_000  # Rows of a file of measurements
MAX_MEASURED_WEIGHTS = 2**28  # Weights of one op in a file of measurements
