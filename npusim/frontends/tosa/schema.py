"""The tables of TOSA's flatbuffer, and the model that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any, ClassVar

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends import flatbuffer
from npusim.frontends.flatbuffer import Bool, Int32, Int32s, Span, Table, UInt8, UInt32, UInt64
from npusim.frontends.model_file import ModelFile
from npusim.frontends.tosa import model
from npusim.ir import I16, Array, Box, Held, Recipe, Source, TensorType, require
from npusim.ir.graph import SMALL

# In the order of their numbers. An op's table of attributes has the op's number in its union.
OPERATORS = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D CLAMP
    ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT
    CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL
    REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ
    CONST_SHAPE MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE
    SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE
    DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE
    RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN
""".split()  # noqa: SIM905
ELEMENTS = """
    UNKNOWN BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2 FP6E2M3 FP6E3M2 FP4E2M1 FP8UE8M0
    INT64 MXINT8
""".split()  # noqa: SIM905

_KNOWN_FEATURES = (
    0b111  # block-scaled tensors, which are refused one by one, and casts from unsigned integers
)


@dataclass(frozen=True)
class Version:
    major: Int32 = -1
    minor: Int32 = -1


@dataclass(frozen=True)
class Compatibility:
    skips: ClassVar = (0,)
    features: UInt64


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Int32s
    type: UInt32
    data: Span
    variable: Bool
    is_unranked: Bool
    variable_name: str
    offset: UInt64
    size: UInt64
    scale_type: UInt32


@dataclass(frozen=True)
class Shape:
    name: str
    rank: UInt32
    data: Span


@dataclass(frozen=True)
class Operator:
    op: UInt32
    attribute_type: UInt8
    attribute: Table | None
    inputs: list[str]
    outputs: list[str]

    def attributes(self, declared: Sequence[Parameter]) -> dict[str, Any]:
        if not declared or self.attribute is None:
            return flatbuffer.defaults(flatbuffer.fields(declared))
        require(self.attribute_type == self.op, "it has the attributes of another op; export it again")
        return self.attribute.values(flatbuffer.fields(declared))


@dataclass(frozen=True)
class Block:
    name: str
    operators: list[Operator]
    tensors: list[Tensor]
    inputs: list[str]
    outputs: list[str]
    shapes: list[Shape]


@dataclass(frozen=True)
class Region:
    name: str
    blocks: list[Block]


@dataclass(frozen=True)
class Graph:
    skips: ClassVar = (2,)
    version: Version | None
    regions: list[Table]  # read only once the version is known
    compatibility: Compatibility | None


def read_model(file: ModelFile) -> model.Model:
    graph = flatbuffer.root(file.data, b"TOSA").read(Graph)
    if graph.version is None:
        raise flatbuffer.Damaged("it states no version")
    require(
        graph.version.major == 1,
        f"it is TOSA {graph.version.major}.{graph.version.minor}; export it again as TOSA 1.0",
    )
    if graph.compatibility and graph.compatibility.features & ~_KNOWN_FEATURES:
        raise NpusimError("it needs a feature of a newer TOSA; export it again as TOSA 1.0")
    blocks: dict[str, model.Block] = {}
    for region in (table.read(Region) for table in graph.regions):
        for place, block in enumerate(region.blocks):
            # Writers call a block by its own name, or by that of its region.
            blocks.setdefault(block.name, read := _block(file, block))
            if place == 0:
                blocks.setdefault(region.name, read)
    if not blocks:
        raise flatbuffer.Damaged("it has no block")
    return model.Model(blocks.get("main") or next(iter(blocks.values())), blocks)


def _named(number: int, names: Sequence[str]) -> str:
    return names[number] if number < len(names) else f"number {number}"


def _block(file: ModelFile, block: Block) -> model.Block:
    def tensor(x: Tensor) -> model.Tensor:
        # A graph of over 2 GB keeps its data behind the flatbuffer.
        span, element = Span(x.offset, x.size) if x.offset > 1 else x.data, _named(x.type, ELEMENTS)
        return model.Tensor(
            x.name,
            f"block-scaled {element}" if x.scale_type else element,
            None if x.is_unranked else x.shape,
            partial(_int48 if element == "INT48" else ModelFile.recipe, file, *span) if span.length else None,
            (x.variable_name or x.name) if x.variable else None,
        )

    def operator(place: int, x: Operator) -> model.Operator:
        kind = _named(x.op, OPERATORS)
        name = next(filter(None, x.outputs), f"{kind.lower()}_{place}")
        return model.Operator(kind, name, x.inputs, x.outputs, x.attributes)

    shapes = [model.Tensor(x.name, "SHAPE", (x.rank,), partial(file.recipe, *x.data)) for x in block.shapes]
    tensors = {x.name: x for x in (*map(tensor, block.tensors), *shapes)}
    operators = [operator(*placed) for placed in enumerate(block.operators)]
    return model.Block(tensors, operators, block.inputs, block.outputs)


def _int48(file: ModelFile, offset: int, length: int, type: TensorType) -> Recipe:
    """Each value is three little-endian halves."""
    halves = file.recipe(offset, length, TensorType((*type.shape, 3), I16))

    def fetch(box: Box) -> Array:
        low, middle, high = np.moveaxis(np.asarray(halves.make((*box, range(3))), np.int64), -1, 0)
        return np.asarray(high << 32 | (middle & 0xFFFF) << 16 | low & 0xFFFF)

    stored = Source(type, fetch)
    return Held(stored.array()) if type.size <= SMALL else stored
