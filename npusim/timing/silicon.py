"""An estimate of a chip's area and of what each operation costs in energy. docs/power.md has the sources."""

from functools import lru_cache
from math import isfinite, log
from typing import NamedTuple

import numpy as np

from npusim.target import Target
from npusim.target.memories import memories
from npusim.target.sections import Operand

# NVDLA's seven sizes at 28 nm, fitted as a fixed part, a part for each int8 MAC and one for each MiB.
CORE_MM2, MAC_MM2, SRAM_MM2 = 0.384, 1.777e-3, 3.32
_AREA_NODE, _SHRINK = 28, log(0.6) / log(16 / 28)  # the same designs take 0.6 of the area at 16 nm
# Most of a MAC's area is registers and wires. This share grows with its multiplier, which gives TPU v4i's arrays.
_MULTIPLIER_SHARE = 0.15

# Picojoules at 45 and at 7 nm. Those of f8 and i16 are assumed from i8.
_Pair = tuple[float, float]
_MULTIPLY: dict[Operand, _Pair] = {
    "i8": (0.2, 0.07), "f8": (0.2, 0.07), "i16": (0.4, 0.14),
    "bf16": (0.68, 0.21), "f16": (1.1, 0.34), "f32": (3.7, 1.31),
}  # fmt: skip
_ADD_INTEGER, _ADD_FLOAT = (0.1, 0.03), (0.9, 0.38)
_SRAM_WORD = {8 << 10: (10, 7.5), 32 << 10: (20, 8.5), 1 << 20: (100, 14)}  # for 8 bytes, by size
_AROUND_ARITHMETIC = 2  # operand registers and the clock cost as much again, as in NVDLA's peak power


class _Interface(NamedTuple):
    mm2_per_gb_per_second: float
    pj_per_byte: float


_DRAM = {
    "soc": _Interface(0, 40),
    "lpddr": _Interface(0.15, 40),
    "ddr": _Interface(0.25, 1300 / 8),
    "gddr": _Interface(0.08, 415 / 8),
    "hbm": _Interface(0.04, 350 / 8),
}


class Energies(NamedTuple):
    """In picojoules: for a MAC of each type, a byte of vector work, and a byte to or from each memory."""

    mac: dict[Operand, float]
    vector: float
    memory: dict[str, float]
    leakage_watts: float


def area(target: Target) -> dict[str, float]:
    """Square millimetres by component, or nothing if the target states no process."""
    silicon, matrix = target.silicon, target.matrix
    if silicon.node_nm is None:
        return {}
    shrink = (silicon.node_nm / _AREA_NODE) ** _SHRINK
    mac, sram = (
        (silicon.mac_um2 or MAC_MM2 * shrink * 1e6) / 1e6,
        silicon.sram_mm2_per_mib or SRAM_MM2 * shrink,
    )
    # The types of an array share its multipliers, so the one that needs most decides.
    widest = max((target.macs_per_cycle(type) * _size(type) for type in matrix.rate), default=0)
    lanes = target.cores * _finite(target.vector.bytes_per_cycle)
    held = (
        x.bytes * (target.cores if x.scope == "core" else 1) for x in memories(target).values() if x.on_chip
    )
    parts = {
        "matrix": widest * mac,
        "vector": lanes * mac,
        "sram": sum(held) / 2**20 * sram,
        "control": target.cores * CORE_MM2 * shrink,
        "dram": _finite(target.dram.bytes_per_second) / 1e9 * _DRAM[silicon.dram].mm2_per_gb_per_second,
    }
    return parts | {"other": sum(parts.values()) * silicon.other_share / (1 - silicon.other_share)}


def energies(target: Target) -> Energies | None:
    """What the process gives, or in its place what the target states. None if there is neither."""
    silicon, stated, places = target.silicon, target.energy, memories(target)
    if silicon.node_nm is None:
        if stated is None:
            return None
        found = Energies({}, 0, dict.fromkeys(places, 0), 0)
    else:
        found = _of_process(target, silicon.node_nm)
    if stated is None:
        return found
    by_place = {name: stated.scratchpad_pj if x.on_chip else stated.dram_pj for name, x in places.items()}
    return found._replace(
        mac=found.mac | stated.mac_pj,
        vector=found.vector if stated.vector_pj is None else stated.vector_pj,
        memory=found.memory | {name: pj for name, pj in by_place.items() if pj is not None},
    )


def _of_process(target: Target, node: float) -> Energies:
    silicon = target.silicon
    volts = 0.6 + 0.4 * target.clock_hz / silicon.nominal_hz  # over the nominal voltage
    mac = {
        type: (_at(node, pj) + _at(node, _ADD_INTEGER if type[0] == "i" else _ADD_FLOAT))
        * _AROUND_ARITHMETIC
        * volts**2
        for type, pj in _MULTIPLY.items()
    }
    memory = {
        name: _sram_byte(node, x.bytes) * volts**2 if x.on_chip else _DRAM[silicon.dram].pj_per_byte
        for name, x in memories(target).items()
    }
    vector = mac["f16"] / 4 if target.types.float_type else mac["i8"] / 2  # half a MAC for each element
    return Energies(mac, vector, memory, sum(area(target).values()) * silicon.leakage_watts_per_mm2 * volts)


def _size(type: Operand) -> float:
    """The area of a MAC, over that of an int8 one. A multiplier's area follows its energy."""
    return 1 + _MULTIPLIER_SHARE * (_MULTIPLY[type][1] / _MULTIPLY["i8"][1] - 1)


def _finite(rate: float) -> float:
    """An unlimited rate stands for an ideal part, which has no size."""
    return rate if isfinite(rate) else 0


def _at(node: float, pj: _Pair) -> float:
    """The power law through both nodes."""
    return float(pj[1] * (pj[0] / pj[1]) ** (log(node / 7) / log(45 / 7)))


@lru_cache(maxsize=64)
def _sram_byte(node: float, size: int) -> float:
    """Between the known sizes, and beyond the largest, by a power law too."""
    sizes, costs = np.log(list(_SRAM_WORD)), np.log([_at(node, pj) for pj in _SRAM_WORD.values()])
    beyond = max(log(size) - sizes[-1], 0) * (costs[-1] - costs[-2]) / (sizes[-1] - sizes[-2])
    return float(np.exp(np.interp(log(size), sizes, costs) + beyond)) / 8
