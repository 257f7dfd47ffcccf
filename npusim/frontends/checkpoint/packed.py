"""Reads a quantised linear. Codes and scales keep their values, and only their place in memory changes."""

from collections.abc import Callable
from dataclasses import replace
from math import lcm

import numpy as np

from npusim.frontends.checkpoint.packings import Packing
from npusim.frontends.checkpoint.scaled import read_scaled
from npusim.frontends.checkpoint.stored import by_rows
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import F16, I32, Array, Held, Recipe, Source, TensorType, require
from npusim.ir.recipes import as_slices
from npusim.quant import Quantised, unpack

Rows = Callable[[slice], Array]  # unsigned codes or zero points of some output channels, one to a byte

_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # which nibble of a word holds each of its eight channels


def read_packed(
    tensors: CheckpointTensors, name: str, shape: tuple[int, int], packing: Packing
) -> tuple[Recipe, Recipe | None]:
    """The weights, and the order in which to take the inputs if the groups had to be brought together."""
    if packing.layout == "plain":
        return read_scaled(tensors, name, shape, packing), None
    middle = 1 << packing.encoding.bits - 1
    reader = _compressed_tensors if packing.layout == "pack-quantized" else _gptq_or_awq
    codes, scales, points = reader(tensors, name, shape, packing)
    if packing.symmetric and points:
        packing = replace(packing, symmetric=_all_in_the_middle(points(slice(0, shape[0])), name, packing))
    format = packing.format(scales.type.dtype)
    order = _group_order(tensors, name, shape[1], format.group_size(shape[1]))

    def make(rows: slice) -> Quantised:
        block = codes(rows) if order is None else codes(rows)[:, order]
        if points and not packing.symmetric:
            return Quantised.from_codes(format, block, scales.array(rows), points(rows))
        return Quantised.from_codes(format, block - np.uint8(middle), scales.array(rows))

    return by_rows(TensorType(shape, format), make), None if order is None else Held(order)


def _gptq_or_awq(
    tensors: CheckpointTensors, name: str, shape: tuple[int, int], packing: Packing
) -> tuple[Rows, Recipe, Rows]:
    (n, k), bits = shape, packing.encoding.bits
    groups = packing.format(F16).groups(k)
    scales = tensors.take(f"{name}.scales", (groups, n)).transpose((1, 0))
    zeros = tensors.take(f"{name}.qzeros", (groups, _words(n, bits)), I32)
    if packing.layout == "awq":
        words = tensors.take(f"{name}.qweight", (k, _words(n, bits)), I32)
        return _across_channels(words, bits, _AWQ_PLACES), scales, _across_channels(zeros, bits, _AWQ_PLACES)
    words = tensors.take(f"{name}.qweight", (_words(k, bits), n), I32)
    if packing.layout == "gptq":
        zeros = _plus_one(zeros, bits)
    return _along_rows(words.transpose((1, 0)), bits, k), scales, _across_channels(zeros, bits)


def _plus_one(words: Recipe, bits: int) -> Recipe:
    """GPTQ's first version takes 1 from every field of a word at once, so a field of 0 borrows from the next."""
    ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return Source(
        words.type, lambda box: (words.array(*as_slices(box)).view(np.uint32) + ones).view(np.int32)
    )


def _compressed_tensors(
    tensors: CheckpointTensors, name: str, shape: tuple[int, int], packing: Packing
) -> tuple[Rows, Recipe, Rows | None]:
    (n, k), bits = shape, packing.encoding.bits
    groups = packing.format(F16).groups(k)
    codes = _along_rows(tensors.take(f"{name}.weight_packed", (n, _words(k, bits)), I32), bits, k)
    scales = tensors.take(f"{name}.weight_scale", (n, groups))
    tensors.unused.discard(f"{name}.weight_shape")
    if packing.symmetric:
        return codes, scales, None
    zeros = tensors.take(f"{name}.weight_zero_point", (_words(n, bits), groups), I32)
    return codes, scales, _across_channels(zeros.transpose((1, 0)), bits)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _fields(words: Array, bits: int) -> Array:
    """The fields of each row of 32-bit words, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return unpack(octets, bits, False, octets.shape[1] * 8 // bits)


def _along_rows(words: Recipe, bits: int, length: int) -> Rows:
    """For `[channels, words]`, where a word holds neighbouring entries of one channel."""
    return lambda rows: _fields(words.array(rows), bits)[:, :length]


def _across_channels(words: Recipe, bits: int, places: Array | None = None) -> Rows:
    """For `[entries, words]`, where a word holds one entry of neighbouring channels."""
    width = lcm(32, bits) // bits  # so many fields fill whole words

    def read(rows: slice) -> Array:
        first = rows.start // width
        wanted = slice(_words(first * width, bits), _words(rows.stop, bits))
        fields = _fields(words.array(slice(None), wanted), bits)
        word, place = np.divmod(np.arange(rows.start, rows.stop), width)
        return fields[:, (word - first) * width + (place if places is None else places[place])].T

    return read


def _all_in_the_middle(points: Array, name: str, packing: Packing) -> bool:
    middle = 1 << packing.encoding.bits - 1
    other, mistaken = ("gptq_v2", middle + 1) if packing.layout == "gptq" else ("gptq", middle - 1)
    require(
        packing.layout == "awq" or (points != mistaken).any(),
        f"'{name}' is symmetric, but all its zero points read as {mistaken}, so the checkpoint is mislabelled; "
        f"set checkpoint_format to '{other}' in its quantization_config",
    )
    return bool((points == middle).all())


def _group_order(tensors: CheckpointTensors, name: str, length: int, size: int) -> Array | None:
    """The inputs sorted by group, or None if they already are."""
    for key in (f"{name}.g_idx", f"{name}.weight_g_idx"):
        if key in tensors:
            groups, wanted = tensors.take(key, (length,), I32).array(), np.arange(length) // size
            order = np.argsort(groups, kind="stable").astype(np.int32)
            require((groups[order] == wanted).all(), f"'{key}' does not put {size} inputs into each group")
            return None if (groups == wanted).all() else order
    return None
