"""Sparse constants, which become dense: no target skips zeros."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated

import numpy as np
from flatbuffers import number_types

from npusim.frontends.flatbuffer import Damaged, Int8, Int32, Int32s, Span, Table, UInt8
from npusim.frontends.model_file import ModelFile
from npusim.ir import Array, Recipe, Source, TensorType, require
from npusim.ir.recipes import as_slices


@dataclass(frozen=True)
class _Int32Vector:
    values: Annotated[Array, number_types.Int32Flags]


@dataclass(frozen=True)
class _Uint16Vector:
    values: Annotated[Array, number_types.Uint16Flags]


@dataclass(frozen=True)
class _Uint8Vector:
    values: Annotated[Array, number_types.Uint8Flags]


@dataclass(frozen=True)
class _Level:
    """An axis of the stored tree. A compressed one lists the entries that each node above it has."""

    is_compressed: Int8
    dense_size: Int32
    segments_type: UInt8
    segments: Table | None
    indices_type: UInt8
    indices: Table | None


@dataclass(frozen=True)
class _Sparsity:
    traversal_order: Int32s
    block_map: Int32s
    levels: list[_Level]


def _vector(kind: int, table: Table | None) -> Array:
    if table is None or not 1 <= kind <= 3:
        raise Damaged("a compressed axis has no indices")
    stored: _Int32Vector | _Uint16Vector | _Uint8Vector
    stored = table.read((_Int32Vector, _Uint16Vector, _Uint8Vector)[kind - 1])  # type: ignore[assignment]
    return stored.values.astype(np.int64)


def _places(sparsity: _Sparsity, shape: tuple[int, ...], count: int) -> Array:
    """The flat index of each of the `count` stored values."""
    paths: list[Array] = []
    nodes = 1
    for level in sparsity.levels:
        if level.is_compressed:
            widths = np.diff(_vector(level.segments_type, level.segments))
            entries = _vector(level.indices_type, level.indices)
            if widths.sum() != len(entries):
                raise ValueError
        elif nodes * level.dense_size <= max(count, sum(shape) * max(shape)):
            widths, entries = np.full(nodes, level.dense_size), np.tile(np.arange(level.dense_size), nodes)
        else:
            raise ValueError
        paths, nodes = [*(np.repeat(path, widths) for path in paths), entries], len(entries)
    by_axis = dict(zip(sparsity.traversal_order, zip(paths, sparsity.levels), strict=True))
    coordinates = [by_axis[axis][0] for axis in range(len(shape))]
    for block, axis in enumerate(sparsity.block_map, len(shape)):
        within, level = by_axis[block]
        coordinates[axis] = coordinates[axis] * level.dense_size + within
    return np.ravel_multi_index(coordinates, shape)


def densified(file: ModelFile, span: Span, type: TensorType, table: Table) -> Recipe:
    sparsity, count = table.read(_Sparsity), span.length * 8 // type.dtype.bits
    stored = file.recipe(*span, type.with_shape((count,)))
    try:
        places = _places(sparsity, type.shape, count)
    except (ValueError, LookupError):
        raise Damaged("its sparse indices do not fit its shape") from None
    require(len(places) == count, f"it has {count} values for {len(places)} sparse indices")

    @cache
    def dense() -> Array:
        values = np.zeros(type.size, type.dtype.numpy)
        values[places] = stored.array()
        return values.reshape(type.shape)

    return Source(type, lambda box: dense()[as_slices(box)])
