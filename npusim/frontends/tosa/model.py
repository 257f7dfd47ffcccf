"""A TOSA graph as its flatbuffer and its MLIR text both state it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from npusim.errors import NpusimError
from npusim.ir import BF16, BOOL, F16, F32, I4, I8, I16, I32, I64, U8, U16, DType, Recipe, TensorType

# TOSA's integers have no sign. Only MLIR marks some that RESCALE reads or writes as unsigned.
DTYPES = {
    "BOOL": BOOL, "INT4": I4, "INT8": I8, "INT16": I16, "INT32": I32, "INT48": I64, "INT64": I64, "SHAPE": I64,
    "UINT8": U8, "UINT16": U16, "FP32": F32, "FP16": F16, "BF16": BF16,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    element: str
    shape: tuple[int, ...] | None  # None if it has no rank; a negative size is open
    data: Callable[[TensorType], Recipe] | None = None
    variable: str | None = None  # its name, which is the same in all blocks

    @property
    def dtype(self) -> DType:
        if self.element not in DTYPES:
            raise NpusimError(
                f"the element type {self.element} is not supported; use bool, integers, FP32, FP16 or BF16"
            )
        return DTYPES[self.element]


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Callable[[Sequence[Parameter]], dict[str, Any]]  # reads those that a converter declares
    sources: Sequence[str] = ()


@dataclass(frozen=True)
class Block:
    tensors: Mapping[str, Tensor]
    operators: Sequence[Operator]
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Model:
    main: Block
    blocks: Mapping[str, Block]  # by the names that branches and loops call them
