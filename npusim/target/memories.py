"""A target's memories as one table, so that scheduling, timing and strict runs need not know them by name."""

from typing import Literal, NamedTuple

from npusim.target.sections import UNLIMITED
from npusim.target.spec import Target


class Memory(NamedTuple):
    scope: Literal["core", "chip", "off chip"]
    """Whether each core has its own, or all share it."""
    bytes: int
    """Off chip, 0 means that it is not stated."""
    core_rate: float = UNLIMITED
    """Bytes that one core can move in a cycle."""
    bus_rate: float = UNLIMITED
    """Bytes that all cores together can move in a cycle."""
    read_latency: float = 0
    write_latency: float = 0

    @property
    def on_chip(self) -> bool:
        return self.scope != "off chip"

    @property
    def has_bus(self) -> bool:
        """Whether transfers of all queues and cores take turns to reach it."""
        return self.scope != "core"


def memories(target: Target) -> dict[str, Memory]:
    """The memories that a target has, by the names of their tables."""
    dram, dma, scratchpad = target.dram, target.dma, target.scratchpad
    latencies = dma.load_latency_cycles, dma.store_latency_cycles
    found = {
        "dram": Memory(
            "off chip", dram.bytes, dma.bytes_per_cycle, dram.bytes_per_second / target.clock_hz, *latencies
        ),
        "scratchpad": Memory(
            "core", scratchpad.bytes, scratchpad.bytes_per_cycle, UNLIMITED, *[scratchpad.latency_cycles] * 2
        ),
    }
    if target.accumulator.bytes:
        found["accumulator"] = Memory("core", target.accumulator.bytes)
    if (shared := target.shared).bytes:
        found["shared"] = Memory(
            "chip", shared.bytes, UNLIMITED, shared.bytes_per_cycle, *[shared.latency_cycles] * 2
        )
    if (flash := target.flash).bytes_per_second:
        rate = flash.bytes_per_second / target.clock_hz
        found["flash"] = Memory("off chip", flash.bytes, dma.bytes_per_cycle, rate, flash.latency_cycles)
    return found


def constant_memory(target: Target) -> str:
    """Where weights and other constants are kept."""
    return "flash" if target.flash.bytes_per_second else "dram"


def resident_memories(target: Target) -> list[str]:
    """Where tensors can stay on chip from one op to the next."""
    return ["scratchpad", "shared"] if target.shared.bytes else ["scratchpad"]


def resident_limits(target: Target) -> dict[str, float]:
    """The bytes of each of those that tensors may take."""
    shares = {"scratchpad": target.scratchpad.resident_share}
    return {name: memories(target)[name].bytes * shares.get(name, 1) for name in resident_memories(target)}
