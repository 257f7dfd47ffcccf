"""Every key of a target file, with its type, range, default and meaning.

A file lists the types, formats and rates that its chip has. Its other keys default to an ideal part,
with no latency and no overhead.
"""

from typing import Annotated, Any, Literal, cast

from msgspec import Meta, field

from npusim.ir import DType, Op, definition
from npusim.quant import Format
from npusim.target.machine import Accumulator, Dma, Dram, Flash, Matrix, Output, Scratchpad, Shared, Vector
from npusim.target.sections import (
    UNLIMITED,
    Amount,
    Capacity,
    Count,
    Float,
    Operand,
    Rate,
    Section,
    Share,
    Size,
    Speed,
    Unit,
    doc,
)

FORMAT = 2
ALL = "*"


class WeightRule(Section, frozen=True, kw_only=True):
    """One family of quantised weights that the matrix engine takes."""

    encoding: str
    groups: tuple[int, ...] | None = None  # 0 is one group per channel; None allows any size
    zero: tuple[Literal["none", "point", "offset"], ...] = ("none", "point", "offset")
    activations: tuple[str, ...] = ("float", "int8", "int16")

    def allows(self, format: Format, activations: str) -> bool:
        encoded = self.encoding in (ALL, format.encoding.name)
        sized = self.groups is None or (format.group or 0) in self.groups
        return (
            encoded
            and sized
            and format.zero in self.zero
            and not {ALL, activations}.isdisjoint(self.activations)
        )

    def __str__(self) -> str:
        sizes = [f"in groups of {size}" if size else "per channel" for size in self.groups or ()]
        symmetry = ", symmetric" if self.zero == ("none",) else ""
        grouping = " or ".join(sizes) or "in any groups"
        encoding = "any encoding" if self.encoding == ALL else self.encoding
        return f"{encoding} {grouping}{symmetry}, with {' or '.join(self.activations)} activations"


class Weights(Section, frozen=True, kw_only=True):
    formats: Annotated[
        tuple[WeightRule, ...],
        doc(
            "Legal quantised weights. Each has an `encoding` such as int4, or `*` for all, and may limit "
            "`groups` (0 is per channel), `zero` (none, point, offset) and `activations` "
            "(float, int8 and int16 unless it lists others, such as fp8, or `*`)."
        ),
    ] = ()
    unpack_engine: Annotated[Unit, doc("The engine that widens 4-bit codes.")] = "matrix"
    unpack_per_cycle: Annotated[Rate, doc("Codes that it widens in a cycle.")] = UNLIMITED
    scale_engine: Annotated[Unit, doc("The engine that applies a scale to each group's sum.")] = "matrix"
    scales_per_cycle: Annotated[Rate, doc("Sums that it scales in a cycle.")] = UNLIMITED

    def allows(self, format: Format, activations: str) -> bool:
        """Whether such weights are legal beside activations that are "float", "int16" or of an encoding."""
        return any(rule.allows(format, activations) for rule in self.formats)


class Types(Section, frozen=True, kw_only=True):
    native: Annotated[
        tuple[str, ...], doc("Element types that the chip has, such as f16 and i8. `*` stands for all.")
    ]
    default_float: Annotated[
        Float | None, doc("What any other float type becomes. By default the first float among them.")
    ] = None
    accumulator: Annotated[Literal["f32", "f16"], doc("The type in which floats are summed.")] = "f32"
    scale: Annotated[Float, doc("The type of the weight scales that npusim makes.")] = "f16"
    requantise: Annotated[
        Literal["single", "double", "float"],
        doc("How integer sums become codes: by multiplier and shift, rounding once or twice, or in f32."),
    ] = "float"

    def has(self, element: str) -> bool:
        return ALL in self.native or element in self.native

    @property
    def float_type(self) -> DType | None:
        """What a float type that the chip lacks becomes. None if it has no float type at all."""
        names = [self.default_float] if self.default_float else DType if ALL in self.native else self.native
        return next((dtype for dtype in map(DType, names) if dtype.is_float), None)


class Ops(Section, frozen=True, kw_only=True):
    primitives: Annotated[
        tuple[str, ...],
        doc("Primitives that the chip has, by name or family, or `*` for all. The rest go to the host."),
    ] = (ALL,)
    composites: Annotated[
        tuple[str, ...],
        doc("Composites that run as one op; the rest decompose. `*` adds all whose parts the chip has."),
    ] = (ALL,)
    fusions: Annotated[tuple[str, ...], doc("Fusions that run as one op. `*` stands for all.")] = (ALL,)
    max_row: Annotated[dict[str, Capacity], doc("The longest row for which a fusion holds, by name.")] = {}

    def has_primitive(self, kind: str) -> bool:
        return not {ALL, kind, definition(kind).family}.isdisjoint(self.primitives)

    def has_fusion(self, name: str) -> bool:
        return ALL in self.fusions or name in self.fusions


class Stack(Section, frozen=True, kw_only=True):
    """What a vendor's compiler and runtime add to the silicon."""

    name: Annotated[str, doc("The software's name in reports. The name of one of `stacks` chooses it.")] = ""
    serves: Annotated[
        Literal["graphs", "decoders"], doc("The models for which one of several `stacks` is chosen.")
    ] = "graphs"
    checkpoint_amp: Annotated[
        Literal["fp32", "fp16", "bf16"],
        doc("What it computes a checkpoint in, unless `--amp` says otherwise."),
    ] = "fp32"
    call_seconds: Annotated[Amount, doc("Time that each run takes beside its ops.")] = 0
    op_seconds: Annotated[Amount, doc("Time to dispatch each op, on top of `launch_cycles`.")] = 0
    token_seconds: Annotated[Amount, doc("Time for each token in a run of a decoder.")] = 0
    switch_seconds: Annotated[
        Amount, doc("Time to reprogram the array for each product, in a decoder's run of several tokens.")
    ] = 0
    converts_io: Annotated[
        bool, doc("Whether the runtime casts or quantises inputs and outputs, so that the chip does not.")
    ] = False
    input_seconds: Annotated[
        dict[str, Amount], doc("Time to bring each input element into the chip's layout, by its type there.")
    ] = {}
    output_seconds: Annotated[dict[str, Amount], doc("The same for each output element.")] = {}
    cpu_bytes_per_second: Annotated[
        Speed | None, doc("If it leaves vector ops to the CPU: the speed of one thread for each core.")
    ] = None
    matrix_efficiency: Annotated[Share, doc("The share of the array's speed that its kernels reach.")] = 1
    vector_efficiency: Annotated[Share, doc("The same for the vector engine.")] = 1


class Policy(Section, frozen=True, kw_only=True):
    key_block: Annotated[Size, doc("Keys in each step of attention's softmax. 0 takes all at once.")] = 128
    split_k: Annotated[
        Size, doc("A float matmul with a longer K is split into partial sums of this length. 0 never splits.")
    ] = 0
    extent_block: Annotated[
        Size, doc("Run-time extents are padded to a multiple of this. 0 pads them to their capacity.")
    ] = 1
    double_buffers: Annotated[bool, doc("Whether the next tile may load while an engine works.")] = True
    prefetch_ops: Annotated[
        int, Meta(ge=1, le=64), doc("How many ops ahead weights may load, while the scratchpad has space.")
    ] = 1
    overlap_ops: Annotated[
        bool, doc("Whether an op may start during the one before it, if it needs nothing of that one.")
    ] = False
    concat_in_place: Annotated[
        bool,
        doc("Whether ops write straight into the tensor that joins their results, which saves the copy."),
    ] = False
    stripes: Annotated[
        bool, doc("Whether chains of ops on images too large to stay on chip may run in stripes of rows.")
    ] = False
    prefetch_input: Annotated[
        bool,
        doc(
            "Whether the largest input of a product that fits starts on chip, in shared memory if there is any."
        ),
    ] = False
    matvec_cycles: Annotated[
        Amount | None,
        doc(
            "If stated, a matrix times a vector, neither of them constant, runs on the vector engine as a multiply "
            "and a reduction, which take so much longer to start."
        ),
    ] = None
    conv_positions: Annotated[
        Size,
        doc(
            "A convolution's tile takes this many positions before it takes more filters than one pass has, "
            "and the loop over filters is the outermost. 0 leaves both to the search."
        ),
    ] = 0

    def padded(self, extent: int, capacity: int) -> int:
        """How many entries the chip works on when `extent` of them are valid."""
        block = self.extent_block or capacity
        return min(capacity, -(-extent // block) * block)


class Silicon(Section, frozen=True, kw_only=True):
    node_nm: Annotated[
        Annotated[float, Meta(ge=1, le=180)] | None,
        doc("The process. If it is stated, reports estimate area and power."),
    ] = None
    nominal_hz: Annotated[Speed, doc("The clock at the nominal voltage. A faster one needs more.")] = 1e9
    dram: Annotated[
        Literal["lpddr", "ddr", "gddr", "hbm", "soc"],
        doc("The interface to DRAM. `soc` is LPDDR that belongs to a larger chip, and so takes no area."),
    ] = "lpddr"
    mac_um2: Annotated[Speed | None, doc("The area of an int8 MAC, in place of the process's.")] = None
    sram_mm2_per_mib: Annotated[Speed | None, doc("The same for on-chip memory.")] = None
    other_share: Annotated[
        float, Meta(ge=0, le=0.9), doc("The share of the die that is none of the parts here, such as links.")
    ] = 0
    leakage_watts_per_mm2: Annotated[Amount, doc("What the chip draws while it is idle.")] = 0.02


class Energy(Section, frozen=True, kw_only=True):
    """In place of what `silicon` gives. Without a process, what is not stated here costs nothing."""

    mac_pj: Annotated[dict[Operand, Amount], doc("Picojoules per MAC, by the wider operand's type.")] = {}
    vector_pj: Annotated[Amount | None, doc("Picojoules per byte that a vector op works on.")] = None
    scratchpad_pj: Annotated[Amount | None, doc("Picojoules per byte read or written on chip.")] = None
    dram_pj: Annotated[Amount | None, doc("Picojoules per byte of DRAM traffic.")] = None


class Evidence(Section, frozen=True, kw_only=True):
    """How well one kind of work was predicted, on measurements that took no part in the fit."""

    work: str
    error: Amount  # the mean of |predicted / measured - 1|
    rows: Count
    stack: str = ""
    cores: tuple[int, ...] = ()
    types: tuple[str, ...]
    bytes: tuple[Amount, Amount]  # the least and the most among all measurements, like the next
    macs_per_byte: tuple[Amount, Amount]


class Calibration(Section, frozen=True, kw_only=True):
    statement: Annotated[str, doc("What reports say about their accuracy when there is no evidence.")] = (
        "uncalibrated: not compared with measurements of a chip"
    )
    evidence: Annotated[
        tuple[Evidence, ...], doc("Held-out errors by kind of work. `npusim calibrate` writes them.")
    ] = ()
    fingerprint: Annotated[str, doc("A hash of the keys for which that evidence holds.")] = ""


class Target(Section, frozen=True, kw_only=True):
    """A chip. Times are in cycles of `clock_hz`."""

    name: Annotated[str, doc("The name in reports. By default the file's.")]
    description: Annotated[str, doc("One line about the chip.")] = ""
    clock_hz: Annotated[Speed, doc("The clock in which all cycles are counted.")]
    cores: Annotated[int, Meta(ge=1, le=4096), doc("Cores, each with its own engines and scratchpad.")]
    launch_cycles: Annotated[Amount, doc("Time to start each op.")] = 0
    reduction_cycles: Annotated[
        Amount, doc("Further start-up time for each reduction in an op, where a reduction ends a kernel.")
    ] = 0
    scratchpad: Scratchpad
    accumulator: Accumulator = field(default_factory=Accumulator)
    shared: Shared = field(default_factory=Shared)
    dram: Dram
    flash: Flash = field(default_factory=Flash)
    dma: Dma = field(default_factory=Dma)
    matrix: Matrix
    output: Output = field(default_factory=Output)
    vector: Vector
    weights: Weights = field(default_factory=Weights)
    types: Types
    ops: Ops = field(default_factory=Ops)
    policy: Policy = field(default_factory=Policy)
    stack: Stack = field(default_factory=Stack)
    stacks: Annotated[
        dict[str, Any],
        doc(
            "Several stacks, a table for each. It holds keys of `stack`, and any of `policy`, `ops`, `types` "
            "and `weights` that differ under that software."
        ),
    ] = {}
    silicon: Silicon = field(default_factory=Silicon)
    energy: Energy | None = None
    calibration: Calibration = field(default_factory=Calibration)
    sources: Annotated[
        dict[str, Annotated[str, Meta(pattern="^(published|fitted|assumed)(:|$)")]],
        doc("Where a key or a table comes from: `published`, `fitted` or `assumed`, then `: why`."),
    ] = {}

    def __post_init__(self) -> None:
        if self.types.default_float and not self.types.has(self.types.default_float):
            raise ValueError("types.default_float is not among types.native; name a float that the chip has")

    def source(self, key: str) -> str:
        """Where a key's value comes from. What nobody vouches for is assumed."""
        while key and key not in self.sources:
            key = key.rpartition(".")[0]
        return self.sources.get(key, "assumed")

    def operand_type(self, product: Op) -> Operand:
        """The type that sets a product's rate. Narrower weights are widened to it, and a float that the chip
        lacks, as in a decomposed attention, counts as the one that it has."""
        x, w = (operand.type for operand in product.operands[:2])
        if x.is_float:
            wanted = str(x.dtype)
        elif not x.quantised:
            return "i16" if x.element.bits > 8 else "i8"
        elif x.format.encoding.compute == w.format.encoding.compute:
            return x.format.encoding.compute
        else:
            wanted = "f16"
        return cast(Operand, wanted if self.types.has(wanted) else str(self.types.float_type or wanted))

    def macs_per_cycle(self, operand: Operand) -> float:
        """The whole chip's peak."""
        matrix = self.matrix
        return self.cores * matrix.arrays * matrix.rows * matrix.columns * matrix.rate_of(operand)

    @property
    def op_cycles(self) -> float:
        """The time to start an op, in hardware and software together."""
        return self.launch_cycles + self.stack.op_seconds * self.clock_hz

    @property
    def vector_bytes_per_cycle(self) -> float:
        """The speed of each core's vector work, wherever the stack runs it."""
        on_cpu = self.stack.cpu_bytes_per_second
        return (
            on_cpu / self.clock_hz if on_cpu else self.vector.bytes_per_cycle * self.stack.vector_efficiency
        )

    @property
    def dram_bytes_per_cycle(self) -> float:
        """The whole chip's peak, as far as the cores can draw it."""
        return min(self.dram.bytes_per_second / self.clock_hz, self.cores * self.dma.bytes_per_cycle)
