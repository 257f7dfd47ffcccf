"""Runs PyTorch's ONNX exporter, and tells it of the quantised ops that it would spell out in floats."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from onnx import ModelProto, TensorProto
from onnxscript import opset21 as op
from torch.export import ExportedProgram

from npusim.errors import NpusimError

_COLOURS = re.compile(r"\x1b\[\d+m")


def to_onnx(program: ExportedProgram) -> ModelProto:
    translations: dict[Any, Any] = {torch.ops.aten._int_mm.default: _integer_product}
    if hasattr(torch.ops.torchao, "dequantize_affine"):
        translations[torch.ops.torchao.dequantize_affine.default] = _dequantize_affine
    try:
        with quiet():
            exported = torch.onnx.export(
                program,
                opset_version=op.version,
                optimize=False,
                verbose=False,
                custom_translation_table=translations,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = _COLOURS.sub("", str(cause)).strip().partition("\n")[0]
        raise NpusimError(
            f"PyTorch cannot express it in ONNX ({reason}); write that op in simpler ones"
        ) from None
    assert exported is not None
    model: ModelProto = exported.model_proto
    return model


@contextmanager
def quiet() -> Iterator[None]:
    """PyTorch warns of its own internals, and of packages that a program does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _integer_product(self: Any, mat2: Any) -> Any:
    return op.MatMulInteger(self, mat2)


def _dequantize_affine(
    input: Any,
    block_size: Sequence[int],
    scale: Any,
    zero_point: Any,
    input_dtype: int,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: int = TensorProto.FLOAT,
) -> Any:
    """torchao's blocks run along the last axis. Its 4-bit codes lie in bytes, and only their range tells."""
    *others, size = block_size
    if set(others) - {1}:
        raise NpusimError(f"blocks of {list(block_size)} do not lie along the last axis")
    narrow = {(-8, 7): TensorProto.INT4, (0, 15): TensorProto.UINT4}.get((quant_min or 0, quant_max or 0))
    shape = op.Concat(op.Shape(input, end=-1), op.Constant(value_ints=[-1]), axis=0)
    points = [] if zero_point is None else [op.Reshape(zero_point, shape)]
    codes, *points = (op.Cast(x, to=narrow or input_dtype) for x in (input, *points))
    values = op.DequantizeLinear(codes, op.Reshape(scale, shape), *points, axis=-1, block_size=size)
    return op.Cast(values, to=output_dtype)
