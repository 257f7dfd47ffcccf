"""Every key of a target file, with its type, range, default and meaning.

The defaults describe an ideal part: no latency, no overhead and no restriction. A file states
only where its chip falls short of that.
"""

from typing import Annotated, Literal

from msgspec import Meta, field

from npusim.target.machine import Accumulator, Dma, Dram, Matrix, Scratchpad, Vector
from npusim.target.sections import (
    UNLIMITED,
    Amount,
    Capacity,
    Count,
    Element,
    Float,
    Operand,
    Rate,
    Section,
    Size,
    Speed,
    Unit,
    doc,
)

FORMAT = 1


class WeightRule(Section, frozen=True, kw_only=True):
    """One family of quantised weights that the matrix engine takes."""

    bits: Literal[4, 8]
    groups: tuple[int, ...] | None = None  # 0 is one group per channel; None allows any size
    zero: tuple[Literal["none", "point", "offset"], ...] = ("none", "point", "offset")
    activations: tuple[Literal["float", "int8"], ...] = ("float", "int8")

    def allows(self, bits: int, group: int | None, zero: str, activations: str) -> bool:
        sized = self.groups is None or (group or 0) in self.groups
        return bits == self.bits and sized and zero in self.zero and activations in self.activations

    def __str__(self) -> str:
        sizes = [f"in groups of {size}" if size else "per channel" for size in self.groups or ()]
        symmetry = ", symmetric" if self.zero == ("none",) else ""
        grouping = " or ".join(sizes) or "in any groups"
        return f"int{self.bits} {grouping}{symmetry}, with {' or '.join(self.activations)} activations"


class Weights(Section, frozen=True, kw_only=True):
    formats: Annotated[
        tuple[WeightRule, ...],
        doc(
            "Legal quantised weights. Each has `bits`, and may limit `groups` (0 is per channel), "
            "`zero` (none, point, offset) and `activations` (float, int8)."
        ),
    ] = (WeightRule(bits=4), WeightRule(bits=8))
    unpack_engine: Annotated[Unit, doc("The engine that widens 4-bit codes.")] = "matrix"
    unpack_per_cycle: Annotated[Rate, doc("Codes that it widens in a cycle.")] = UNLIMITED
    scale_engine: Annotated[Unit, doc("The engine that applies a scale to each group's sum.")] = "matrix"
    scales_per_cycle: Annotated[Rate, doc("Sums that it scales in a cycle.")] = UNLIMITED

    def allows(self, bits: int, group: int | None, zero: str, activations: str) -> bool:
        """Whether such weights are legal beside "float" or "int8" activations."""
        return any(rule.allows(bits, group, zero, activations) for rule in self.formats)


class Types(Section, frozen=True, kw_only=True):
    missing: Annotated[tuple[Element, ...], doc("Element types that the chip lacks.")] = ()
    default_float: Annotated[Float, doc("What a missing float type becomes.")] = "f32"
    accumulator: Annotated[Literal["f32", "f16"], doc("The type in which floats are summed.")] = "f32"
    scale: Annotated[Float, doc("The type of the weight scales that npusim makes.")] = "f16"

    def has(self, element: str) -> bool:
        return element not in self.missing


class Ops(Section, frozen=True, kw_only=True):
    missing: Annotated[tuple[str, ...], doc("Primitives that the chip lacks. They go to the host.")] = ()
    composites: Annotated[
        tuple[str, ...], doc("Composites that run as one op; the rest decompose. `*` stands for all.")
    ] = ("*",)
    fusions: Annotated[tuple[str, ...], doc("Fusions that run as one op. `*` stands for all.")] = ("*",)
    max_row: Annotated[dict[str, Capacity], doc("The longest row for which a fusion holds, by name.")] = {}

    def has_primitive(self, kind: str) -> bool:
        return kind not in self.missing

    def has_composite(self, kind: str) -> bool:
        return "*" in self.composites or kind in self.composites

    def has_fusion(self, name: str) -> bool:
        return "*" in self.fusions or name in self.fusions


class Policy(Section, frozen=True, kw_only=True):
    key_block: Annotated[Size, doc("Keys in each step of attention's softmax. 0 takes all at once.")] = 128
    split_k: Annotated[
        Size, doc("A float matmul with a longer K is split into partial sums of this length. 0 never splits.")
    ] = 0
    extent_block: Annotated[
        Size, doc("Run-time extents are padded to a multiple of this. 0 pads them to their capacity.")
    ] = 1
    double_buffers: Annotated[bool, doc("Whether the next tile may load while an engine works.")] = True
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


class Energy(Section, frozen=True, kw_only=True):
    mac_pj: Annotated[dict[Operand, Amount], doc("Picojoules per MAC, by the wider operand's type.")] = {}
    vector_pj: Annotated[Amount, doc("Picojoules per byte that a vector op works on.")] = 0
    scratchpad_pj: Annotated[Amount, doc("Picojoules per byte read or written on chip.")] = 0
    dram_pj: Annotated[Amount, doc("Picojoules per byte of DRAM traffic.")] = 0


class Evidence(Section, frozen=True, kw_only=True):
    """How well one kind of work was predicted, on measurements that took no part in the fit."""

    work: str
    error: Amount  # the mean of |predicted / measured - 1|
    rows: Count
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
    dram: Dram
    dma: Dma = field(default_factory=Dma)
    matrix: Matrix
    vector: Vector
    weights: Weights = field(default_factory=Weights)
    types: Types = field(default_factory=Types)
    ops: Ops = field(default_factory=Ops)
    policy: Policy = field(default_factory=Policy)
    energy: Energy | None = None
    calibration: Calibration = field(default_factory=Calibration)
    sources: Annotated[
        dict[str, Annotated[str, Meta(pattern="^(published|fitted|assumed)(:|$)")]],
        doc("Where a key or a table comes from: `published`, `fitted` or `assumed`, then `: why`."),
    ] = {}

    def __post_init__(self) -> None:
        if not self.types.has(self.types.default_float):
            raise ValueError("types.default_float is among types.missing; name a float that the chip has")

    def source(self, key: str) -> str:
        """Where a key's value comes from. What nobody vouches for is assumed."""
        while key and key not in self.sources:
            key = key.rpartition(".")[0]
        return self.sources.get(key, "assumed")

    def macs_per_cycle(self, operand: Operand) -> float:
        """The whole chip's peak."""
        matrix = self.matrix
        return self.cores * matrix.arrays * matrix.rows * matrix.columns * matrix.rate.get(operand, 1)

    @property
    def dram_bytes_per_cycle(self) -> float:
        """The whole chip's peak, as far as the cores can draw it."""
        return min(self.dram.bytes_per_second / self.clock_hz, self.cores * self.dma.bytes_per_cycle)
