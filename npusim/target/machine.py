"""The memories and engines of a chip, as tables of a target file."""

from typing import Annotated, Literal

from msgspec import Meta

from npusim.errors import NpusimError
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
    doc,
)


class Scratchpad(Section, frozen=True, kw_only=True):
    bytes: Annotated[Capacity, doc("On-chip memory of each core.")]
    resident_share: Annotated[
        float, Meta(ge=0, le=0.9), doc("The part of it that may hold tensors from one op to the next.")
    ] = 0.5
    bytes_per_cycle: Annotated[Rate, doc("Speed of each core's copies to and from such tensors.")] = UNLIMITED
    latency_cycles: Annotated[Amount, doc("Start-up time of such a copy.")] = 0
    direct: Annotated[
        bool, doc("Whether engines read and write such tensors where they lie, with no copy and no buffer.")
    ] = False


class Accumulator(Section, frozen=True, kw_only=True):
    bytes: Annotated[
        Size, doc("Memory of each core for the matrix engine's results. With 0 they go to the scratchpad.")
    ] = 0


class Shared(Section, frozen=True, kw_only=True):
    bytes: Annotated[
        Size, doc("On-chip memory of all cores, which holds tensors between ops. 0 is none.")
    ] = 0
    bytes_per_cycle: Annotated[Rate, doc("Its bandwidth, for all cores and both directions.")] = UNLIMITED
    latency_cycles: Annotated[Amount, doc("Start-up time of a transfer to or from it.")] = 0


class Dram(Section, frozen=True, kw_only=True):
    bytes_per_second: Annotated[Rate, doc("Bandwidth, shared by all cores and both directions.")]
    bytes: Annotated[Size, doc("Capacity. 0 means that it is not stated.")] = 0


class Flash(Section, frozen=True, kw_only=True):
    bytes_per_second: Annotated[
        Rate | None,
        doc("Bandwidth of a second memory off chip. If this is stated, weights are there and not in DRAM."),
    ] = None
    bytes: Annotated[Size, doc("Its capacity. 0 means that it is not stated.")] = 0
    latency_cycles: Annotated[Amount, doc("Start-up time of a read from it.")] = 0


class Dma(Section, frozen=True, kw_only=True):
    bytes_per_cycle: Annotated[Rate, doc("The most that one core can move to and from DRAM.")] = UNLIMITED
    channels: Annotated[Count, doc("Transfers that a queue keeps in flight, which hides their latency.")] = 1
    load_latency_cycles: Annotated[Amount, doc("Start-up time of a read from DRAM.")] = 0
    store_latency_cycles: Annotated[Amount, doc("Start-up time of a write to DRAM.")] = 0
    burst_bytes: Annotated[
        Count, doc("Each contiguous run of a transfer takes the time of whole bursts.")
    ] = 1
    run_cycles: Annotated[
        Amount, doc("Extra time for each further contiguous run of a strided transfer.")
    ] = 0
    posted_copies: Annotated[
        bool, doc("Whether a copy from memory to memory hides the latency of its write behind its read's.")
    ] = False
    multicast: Annotated[bool, doc("Whether a tile that several cores need is sent to them all at once.")] = (
        False
    )
    prefetch: Annotated[bool, doc("Whether weights may load while the op before them still runs.")] = True


class Matrix(Section, frozen=True, kw_only=True):
    rows: Annotated[Count, doc("Height of an array. It holds K, or M when outputs are stationary.")]
    columns: Annotated[Count, doc("Width of an array. It holds N, or M when inputs are stationary.")]
    arrays: Annotated[Count, doc("Arrays in each core.")] = 1
    dataflow: Annotated[Literal["weight", "output", "input"], doc("What stays in the array.")] = "weight"
    rate: Annotated[
        dict[Operand, Speed],
        doc("MACs per cell and cycle, by the wider operand's type. It multiplies no other."),
    ] = {}
    load_cycles: Annotated[
        Amount | None, doc("Time to put a stationary operand in place. By default one cycle a row.")
    ] = None
    fill_cycles: Annotated[Amount | None, doc("Time for data to enter. By default rows - 1.")] = None
    drain_cycles: Annotated[Amount | None, doc("Time for results to leave. By default columns - 1.")] = None
    overlap: Annotated[
        Literal["none", "load", "all"],
        doc("What a pass through the array hides of the next: nothing, its load, or fill and drain too."),
    ] = "all"
    swaps_operands: Annotated[
        bool, doc("Whether the operands may change roles, where the transposed product is quicker.")
    ] = False
    stream_block: Annotated[Count, doc("The streamed dimension is padded to a multiple of this.")] = 1
    position_block: Annotated[
        tuple[Count, Count], doc("A convolution's output is padded to blocks of this height and width.")
    ] = (1, 1)
    packs_taps: Annotated[
        bool, doc("Whether a convolution's taps share a pass. If not, each tap pads its channels.")
    ] = True
    channel_block: Annotated[
        Count, doc("A convolution's input channels are padded to a multiple of this.")
    ] = 1
    image_channels: Annotated[
        Size, doc("An input of up to this many channels is padded only to that, and its taps share a pass.")
    ] = 0
    packs_groups: Annotated[
        bool, doc("Whether narrow groups of a convolution share a pass, as blocks along the diagonal.")
    ] = False
    depthwise_efficiency: Annotated[
        Share | None,
        doc(
            "The share of the peak in a depthwise mode, on inputs of one byte. It pads channels to `columns`."
        ),
    ] = None
    efficiency: Annotated[Share, doc("The share of its rate that the array sustains.")] = 1
    transposed_cycles: Annotated[
        Amount,
        doc(
            "Extra time for each cycle's worth of MACs in a type of `vector.convert_cycles`, where the result "
            "is converted into another layout than its operands."
        ),
    ] = 0
    issue_cycles: Annotated[Amount, doc("Fixed cost of each matrix instruction.")] = 0
    overlaps_vector: Annotated[
        bool, doc("Whether an instruction that needs both engines, like attention, runs them at once.")
    ] = True

    def rate_of(self, operand: Operand) -> float:
        if operand not in self.rate:
            raise NpusimError(
                f"the target states no matrix.rate.{operand}, so it has no product in {operand}; state that "
                "rate, or choose other types with --amp, --weights and --activations"
            )
        return self.rate[operand]


class Output(Section, frozen=True, kw_only=True):
    elements_per_cycle: Annotated[
        Rate | None,
        doc(
            "Speed of a stage behind each core's arrays that adds biases, rescales and clamps, if there is one."
        ),
    ] = None
    lookups_per_cycle: Annotated[
        Rate | None,
        doc("Its speed through a table, which holds any function of one value. By default it has none."),
    ] = None
    residual: Annotated[bool, doc("Whether it can take in a second tensor.")] = False
    pooling: Annotated[bool, doc("Whether it can pool.")] = False
    standalone: Annotated[
        bool, doc("Whether it also takes ops that have no product, with the array idle.")
    ] = True

    @property
    def abilities(self) -> frozenset[str]:
        has = {
            "table": self.lookups_per_cycle,
            "residual": self.residual,
            "pooling": self.pooling,
            "standalone": self.standalone,
        }
        return frozenset(["arithmetic", *filter(has.get, has)] if self.elements_per_cycle else [])


class Vector(Section, frozen=True, kw_only=True):
    bytes_per_cycle: Annotated[Rate, doc("Width of each core's vector units together.")]
    cycles: Annotated[
        dict[str, Amount],
        doc(
            "Cycles per vector, by op. A primitive defaults to its class (`simple`, `div` or `exp`) or 1, "
            "and a composite to its parts."
        ),
    ] = {}
    convert_cycles: Annotated[
        dict[Float, Amount],
        doc("Cycles per vector to read or write a type that the chip stores but does not compute in."),
    ] = {}
    issue_cycles: Annotated[Amount, doc("Fixed cost of each vector instruction.")] = 0
