"""Reads a layer's experts as one stack, `[experts, outputs, inputs]`, however its files hold them."""

from npusim.frontends.checkpoint.scaled import read_scales
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import U8, Box, Data, Recipe, Shape, Source, TensorType
from npusim.ir.recipes import as_slices
from npusim.quant import Format, Quantised
from npusim.quant.encodings import encoding


def read_fused(
    tensors: CheckpointTensors, block: str, role: str, shape: Shape, gpt_oss: bool
) -> tuple[Recipe, Recipe | None]:
    """The weights and biases from one tensor for all experts, where the gate and the up projection share one."""
    (count, n, k), down = shape, role == "down_proj"
    name, stored = (f"{block}.{role}", n) if down else (f"{block}.gate_up_proj", 2 * n)
    half = int(role == "up_proj")
    rows = range(half, stored, 1 if down else 2) if gpt_oss else range(half * n, half * n + n)
    if f"{name}_blocks" in tensors:
        weights = _mxfp4(tensors, name, (count, stored, k))
    elif gpt_oss:
        weights = tensors.take(name, (count, k, stored)).transpose((0, 2, 1))
    else:
        weights = tensors.take(name, (count, stored, k))
    bias = tensors.take(f"{name}_bias", (count, stored)).crop((range(count), rows)) if gpt_oss else None
    return weights.crop((range(count), rows, range(k))), bias


def _mxfp4(tensors: CheckpointTensors, name: str, shape: Shape) -> Recipe:
    format = Format(encoding("mxfp4"))
    groups = (*shape[:2], format.groups(shape[2]))
    blocks = tensors.take(f"{name}_blocks", (*groups, 16), U8)
    scales = read_scales(tensors, f"{name}_scales", groups, format.encoding)

    def fetch(box: Box) -> Data:
        *rows, columns = as_slices(box)
        codes, steps = blocks.array(*rows), scales.array(*rows).astype(format.scale_dtype)
        return Quantised(format, shape[2], codes.reshape(*steps.shape[:2], groups[2] * 16), steps)[
            :, :, columns
        ]

    return Source(TensorType(shape, format), fetch)
