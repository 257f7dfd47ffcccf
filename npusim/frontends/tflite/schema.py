"""The parts of TFLite's schema that import reads. Each op's options are declared by its converter."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, ClassVar

from npusim.frontends.flatbuffer import (
    INT8,
    Bool,
    Damaged,
    Float32Array,
    Int8,
    Int32,
    Int32s,
    Int64Array,
    Span,
    Table,
    UInt8,
    UInt32,
    UInt64,
)

VERSION = 3

# In the order of their numbers.
OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP
    FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX
    SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD
    UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX
    DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER
    GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL
    NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT
    LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE
    RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2
    ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY
    SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D
    IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM
    STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION
    STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE
    STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR
    STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
    STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT
    STABLEHLO_CASE
""".split()  # noqa: SIM905
TENSOR_TYPES = """
    FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64 RESOURCE
    VARIANT UINT32 UINT16 INT4 BFLOAT16 INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2
""".split()  # noqa: SIM905


class Padding(IntEnum):
    SAME = 0
    VALID = 1


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4


PaddingOption = Annotated[Padding, INT8]
Fused = Annotated[Activation, INT8]


@dataclass(frozen=True)
class Quantization:
    skips: ClassVar = (0, 1)
    scale: Float32Array
    zero_point: Int64Array
    details_type: UInt8
    details: Table | None
    quantized_dimension: Int32


@dataclass(frozen=True)
class Tensor:
    skips: ClassVar = (8, 9)
    shape: Int32s
    type: Int8
    buffer: UInt32
    name: str
    quantization: Quantization | None
    is_variable: Bool
    sparsity: Table | None
    shape_signature: Int32s
    external_buffer: UInt32


@dataclass(frozen=True)
class Operator:
    skips: ClassVar = (5, 6, 7, 9, 10)
    opcode_index: UInt32
    inputs: Int32s
    outputs: Int32s
    builtin_options_type: UInt8
    builtin_options: Table | None
    intermediates: Int32s
    builtin_options_2_type: UInt8
    builtin_options_2: Table | None


@dataclass(frozen=True)
class OperatorCode:
    skips: ClassVar = (2,)
    deprecated_builtin_code: Int8
    custom_code: str
    builtin_code: Int32

    @property
    def name(self) -> str:
        number = max(self.deprecated_builtin_code, self.builtin_code)
        return OPERATORS[number] if 0 <= number < len(OPERATORS) else f"number {number}"


@dataclass(frozen=True)
class SubGraph:
    tensors: list[Tensor]
    inputs: Int32s
    outputs: Int32s
    operators: list[Operator]

    def tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.tensors):
            raise Damaged(f"it names tensor {index} of {len(self.tensors)}")
        return self.tensors[index]

    def name(self, index: int) -> str:
        return self.tensor(index).name or f"tensor_{index}"


@dataclass(frozen=True)
class Buffer:
    data: Span
    offset: UInt64
    size: UInt64

    @property
    def span(self) -> Span:
        """A model of over 2 GB keeps its buffers behind the flatbuffer."""
        return Span(self.offset, self.size) if self.offset > 1 else self.data


@dataclass(frozen=True)
class Model:
    skips: ClassVar = (3,)
    version: UInt32
    operator_codes: list[OperatorCode]
    subgraphs: list[SubGraph]
    buffers: list[Buffer]
