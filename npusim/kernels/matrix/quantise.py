"""Quantises activations, and turns quantised rows back into floats."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npusim.kernels.codegen.emitter import Emitter, Ptr
from npusim.kernels.codegen.jit import Kernel, emitted, variants
from npusim.kernels.codegen.nest import Walk
from npusim.kernels.codegen.vector import BF16, F32, FLOATS, I8, I32, I64, KINDS, U8, U16, U32, Val
from npusim.kernels.matrix.decoders import Decoder, decoder_variants
from npusim.kernels.matrix.dots import Dot
from npusim.kernels.matrix.packing import portable_point
from npusim.kernels.matrix.panels import ROW_HEADER, RUNS, Groups, Record, each_group

_SINGLE = np.finfo(np.float32)
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.


def _largest(e: Emitter, values: Ptr, length: Val, lanes: int) -> Val:
    """The bits of the largest magnitude. Compared as bits, a NaN wins and stays."""
    largest = e.var(e.const(0, I32, e.lanes))
    for k in e.range(0, length, lanes):
        sizes = abs((values + k).load(lanes, count=length - k).to(F32)).bitcast(I32)
        largest.set(largest.max(_fitted(sizes, Val.max)))
    return largest.reduce(Val.max)


def _scale(e: Emitter, values: Ptr, length: Val, lanes: int, top: Val | int = 127) -> Val:
    """The largest magnitude over the greatest level, kept finite and normal."""
    scale = _largest(e, values, length, lanes).bitcast(F32) / top
    return scale.like(float(_SINGLE.max)).min(scale.like(float(_SINGLE.tiny)).max(scale))


def _power_scale(largest: Val, top: Val) -> Val:
    """As `quant.power_scales`. The least, 2**-127, is subnormal."""
    exponent = (largest >> 23) - (top.bitcast(I32) >> 23) + 127
    return (largest >> 23).eq(255).select(0x7FC00000, (exponent << 23).max(1 << 22)).bitcast(F32)


def _fitted(values: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """Folded, or filled up with zeros, to one register."""
    lanes = values.code.isa.lanes
    if values.lanes < lanes:
        return values.shuffle(range(lanes), values.like(0))
    return values if values.lanes == lanes else _fitted(combine(*values.halves()), combine)


def _rounded(steps: Val) -> Val:
    return (steps + _ROUNDER).bitcast(I32) - steps.like(_ROUNDER).bitcast(I32)


def _codes(values: Val, scale: Val, top: Val | int = 127) -> Val:
    return _rounded((values.to(F32) / scale).max(-top).min(top))


class Levels(NamedTuple):
    """What `quantise_rows` is told of an encoding."""

    top: Val  # the greatest level, as the bits of a float32
    bits: Val
    mantissa: Val  # a float's bits of mantissa
    least: Val  # the exponent of its least normal number, as float32 writes it

    def float_codes(self, values: Val, scale: Val) -> Val:
        steps, top = values.to(F32) / scale, self.top.to(I32).bitcast(F32)
        size, mantissa, least = abs(steps).min(top), self.mantissa.to(I32), self.least.to(I32)
        # Counted in units of its own last place, a number rounds like an integer. A carry raises the exponent.
        exponent = (size.bitcast(I32) >> 23).max(least)
        units = _rounded(size * (mantissa + 254 - exponent << 23).bitcast(F32))
        signs = (steps.bitcast(U32) >> 31).bitcast(I32)
        return (exponent - least << mantissa) + units | signs << self.bits.to(I32) - 1


@variants(
    lambda source, slot, kind: source == "f32" or (slot, kind) == (8, "integer"),
    source=("f32", "f16", "bf16"),
    slot=(4, 8),
    kind=("integer", "float", "mx"),
)
def quantise_rows(source: str, slot: int, kind: str) -> Kernel:
    """Only bytes of integers, the usual case, come straight from a half type."""

    @emitted
    def quantise(e: Emitter, rows: Walk, depth: Val, size: Val, levels: Levels) -> None:
        top = levels.top.to(I32).bitcast(F32)
        for x, codes, scales in rows.each(e, 3):
            for group, first, length in each_group(e, depth, size):
                values = e.pointer(x, KINDS[source]) + first
                if kind == "mx":
                    scale = _power_scale(_largest(e, values, length, e.lanes), top)
                    e.pointer(scales, BF16)[group] = scale.to(BF16)
                else:
                    scale = e.pointer(scales, F32)[group] = _scale(e, values, length, e.lanes, top)
                for k in e.range(0, length, e.lanes):
                    part = (values + k).load(e.lanes, count=length - k)
                    octets = (
                        _codes(part, scale, top) if kind == "integer" else levels.float_codes(part, scale)
                    ).to(U8)
                    if slot == 4:
                        pairs = octets.bitcast(U16)
                        octets = (pairs & 0x0F | pairs >> 4 & 0xF0).to(U8)
                    target = e.pointer(codes, U8) + (first + k) * slot // 8
                    target.store(octets, count=((length - k) * slot).ceil_div(8))

    return quantise


@variants(source=("f32", "f16", "bf16", "i8"), bits=(4, 8), run=RUNS)
def pack_rows(source: str, bits: int, run: int) -> Kernel:
    """Lays activations out for weights of `bits` bits. Floats are quantised on the way."""

    @emitted
    def pack(e: Emitter, rows: Walk, groups: Groups, point: Val) -> None:
        kind, stored = KINDS[source], Dot(e.isa, bits).activation
        stride = groups.padded * (stored.bits // 8) + ROW_HEADER
        for x, scales, target in rows.each(e, 3):
            # In two passes, so that the long wait for one scale overlaps with those for the next ones.
            for group, first, length in each_group(e, groups.depth, groups.size):
                values, header = e.pointer(x, kind) + first, e.pointer(target + group * stride, F32)
                header[0] = e.pointer(scales, F32)[group] if kind == I8 else _scale(e, values, length, run)
            for group, first, length in each_group(e, groups.depth, groups.size):
                values, header = e.pointer(x, kind) + first, e.pointer(target + group * stride, F32)
                scale, total = header[0], e.var(e.const(0, I32, e.lanes))
                for k in e.range(0, length, run):
                    part = (values + k).load(run, count=length - k)
                    codes = part.to(I32) if kind == I8 else _codes(part, scale)
                    total.set(total + _fitted(codes, operator.add))
                    ((header.cast(U8) + ROW_HEADER).cast(stored) + k).store(codes.to(stored))
                summed = total.reduce(operator.add)
                header.cast(I32)[1], header[2] = -summed * point.to(I32), summed.to(F32) * scale

    return pack


@decoder_variants()
def dequantise_rows(bits: int, decoder: str) -> Kernel:
    @emitted
    def dequantise(e: Emitter, rows: Walk, groups: Groups) -> None:
        """From the portable form to float32."""
        for packed, scales, zeros, target in rows.each(e, 4):
            for group, first, length in each_group(e, groups.depth, groups.size):
                scale, offset = e.var(e.const(0, F32)), e.var(e.const(0, F32))
                for kind in e.choose(groups.scale, FLOATS):
                    scale.set(e.pointer(scales, kind)[group].to(F32))
                    if decoder == "offset":
                        offset.set(e.pointer(zeros, kind)[group].to(F32))
                point = groups.bias
                if decoder == "point":
                    point = portable_point(e.pointer(zeros, U8), group, bits, groups.bias)
                constants = e.pointer(groups.constants, F32)
                decode = Decoder(
                    bits, decoder, constants, scale, point, offset if decoder == "offset" else None
                )
                for k in e.range(first, first + length, e.lanes):
                    count, source = first + length - k, e.pointer(packed, U8) + k * bits // 8
                    codes = source.load(e.lanes * bits // 8, count=(count * bits).ceil_div(8))
                    if bits == 4:
                        both = [i // 2 + i % 2 * codes.lanes for i in range(e.lanes)]
                        codes = codes.shuffle(both, codes >> 4)
                    (e.pointer(target, F32) + k).store(decode(codes ^ groups.bias.to(U8)), count=count)

    return dequantise


@decoder_variants()
def gather_rows(bits: int, decoder: str) -> Kernel:
    """Reads rows of a table as products hold it, so that a tied output head needs no second copy."""

    @emitted
    def gather(e: Emitter, rows: Walk, table: Val, apart: Val, groups: Groups) -> None:
        dot = Dot(e.isa, bits)
        shifts = e.vector(map(dot.shift, range(dot.depth)), U32)
        for index, target in rows.each(e, 2):
            row = e.pointer(index, I64)[0]
            start = Record.first(e.pointer(table, U8), apart, groups, bits, row, lanes=1)
            for group, first, length in each_group(e, groups.depth, groups.size):
                record = start.later(group)
                decode = record.decoder(decoder)
                for k in e.range(0, length, dot.depth):
                    codes = record.line(k // dot.depth)[0] >> shifts
                    (e.pointer(target, F32) + (first + k)).store(decode(codes), count=length - k)

    return gather
