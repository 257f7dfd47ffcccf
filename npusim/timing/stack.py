"""The time that a vendor's software adds to that of the chip."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from math import prod

from msgspec.structs import replace

from npusim.ir import Extents, Graph, Op, Value, resolve_extents
from npusim.ops.tiling import valid_size
from npusim.target import Target
from npusim.target.boundary import viewed
from npusim.target.stacks import is_decoder
from npusim.timing.report import OpReport

Samples = Sequence[tuple[Extents, int]]
"""The extents of some runs, and how many runs each stands for."""


def with_stack_time(
    graph: Graph, reports: Sequence[OpReport], target: Target, samples: Samples, conversions: Set[Op]
) -> list[OpReport]:
    """The ops' reports, with the stack's time under the stall `stack`. The first op bears that of the call."""
    stack, seconds, ops = target.stack, defaultdict[Op | None, float](float), dict(zip(graph.ops, reports))
    for op in conversions:
        empty = dict.fromkeys(("cycles", "busy_cycles", "dma_cycles", "dram_bytes", "onchip_bytes"), 0)
        ops[op] = replace(ops[op], **empty, stalls={}, bound="overhead")
    first = next((op for op, report in ops.items() if report.cycles or op in conversions), None)
    decoder = bool(stack.token_seconds or stack.switch_seconds) and is_decoder(graph)
    for extents, runs in samples:
        valid = resolve_extents(graph, extents)
        seconds[first] += runs * stack.call_seconds
        for converter, each in _handovers(graph, target, valid, conversions):
            seconds[converter or first] += runs * each
        if decoder:
            ids = next(iter(graph.inputs.values()))
            seconds[first] += runs * _size(ids, valid) * stack.token_seconds
            for op in graph.ops if ids.shape[-1] > 1 else ():
                seconds[op] += runs * stack.switch_seconds * bool(ops[op].macs)
    return [_delayed(report, round(seconds[op] * target.clock_hz), target) for op, report in ops.items()]


def _handovers(
    graph: Graph, target: Target, valid: Mapping[str, int], conversions: Set[Op]
) -> Iterator[tuple[Op | None, float]]:
    """The seconds for each input and output, with the op that converts its type, if there is one."""
    stack = target.stack
    for x in graph.inputs.values() if stack.input_seconds else ():
        op = next((op for op in conversions if viewed(op.operands[0]) is x), None)
        yield op, _size(x, valid) * stack.input_seconds.get(str((op.result if op else x).type.element), 0)
    for x in graph.outputs.values() if stack.output_seconds else ():
        op = made if (made := viewed(x).producer) in conversions else None
        yield (
            op,
            _size(x, valid) * stack.output_seconds.get(str((op.operands[0] if op else x).type.element), 0),
        )


def _size(x: Value, valid: Mapping[str, int]) -> int:
    return prod(valid_size(size, valid) for size in x.shape)


def _delayed(report: OpReport, added: int, target: Target) -> OpReport:
    """Timing counts an op's dispatch within its launch, since weights may load meanwhile."""
    launch = report.stalls.get("launch", 0)
    dispatch = round(launch * (1 - target.launch_cycles / target.op_cycles)) if target.stack.op_seconds else 0
    if not added + dispatch:
        return report
    stalls = report.stalls | {"launch": launch - dispatch, "stack": added + dispatch}
    return replace(
        report,
        cycles=report.cycles + added,
        stalls={cause: cycles for cause, cycles in stalls.items() if cycles},
        bound="overhead" if added > report.cycles and report.bound != "host" else report.bound,
    )


def stack_cycles(reports: Sequence[OpReport], target: Target) -> int:
    """The stack's own stalls, its work on the CPU, and what its kernels lose of the engines' speed."""
    shares = {
        "stack": 1,
        "vector": 1 if target.stack.cpu_bytes_per_second else 1 - target.stack.vector_efficiency,
        "matrix": 1 - target.stack.matrix_efficiency,
    }
    total = 0.0
    for report in reports:
        busy = {"matrix": report.matrix_cycles, "vector": report.vector_cycles, "dma": report.dma_cycles}
        causes = report.stalls | {max(busy, key=busy.__getitem__): report.busy_cycles}
        total += sum(causes.get(cause, 0) * share for cause, share in shares.items())
    return round(total)
