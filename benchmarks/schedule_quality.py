"""How far the scheduler is from an exhaustive search, and whether more hardware is ever slower."""

import argparse
import random
from math import ceil

from npusim.schedule import schedule
from npusim.target import flatten, load_target
from npusim.timing import time_program
from tests.schedule.exhaustive import fewest_cycles
from tests.schedule.workloads import ONE_OP, build, classifier, decoder, network, perceptron
from tests.timing.toy import linear

MECHANISMS = {
    "cores": [1, 2, 6, 11, 16],
    "scratchpad.direct": [False, True],
    "scratchpad.resident_share": [0, 0.5, 0.9],
    "shared.bytes": [0, 0, 2**20],
    "shared.bytes_per_cycle": [256],
    "dma.multicast": [False, True],
    "policy.concat_in_place": [False, True],
    "policy.overlap_ops": [False, True],
    "policy.prefetch_ops": [1, 8],
    "policy.stripes": [False, True],
}


def drawn_target(draw, array, scratchpad):
    keys = {
        "cores": [1, 2, 3, 4],
        "launch_cycles": [0, 200],
        "scratchpad.bytes": scratchpad,
        "dram.bytes_per_second": [2e9, 16e9, 64e9],
        "dma.channels": [1, 2],
        "dma.load_latency_cycles": [0, 10, 200],
        "matrix.rows": array,
        "matrix.columns": array,
        "matrix.dataflow": ["weight", "output", "input"],
        "matrix.overlap": ["all", "load", "none"],
        "matrix.issue_cycles": [0, 16],
    }
    return load_target("generic", {key: draw.choice(values) for key, values in keys.items()})


def against_every_plan(draw):
    target = drawn_target(draw, [2, 3, 4], [160, 400, 4000])
    program = schedule(linear(*(draw.randint(1, 9) for _ in "mnk")), target)
    return time_program(program).cycles / fewest_cycles(program)


def against_plans_in_whole_blocks(draw):
    target = drawn_target(draw, [32], [2**15, 2**17, 2**21])
    program = schedule(linear(*(32 * draw.randint(1, 9) for _ in "mnk")), target)
    return time_program(program).cycles / fewest_cycles(program, 32)


def with_more_hardware(draw):
    if draw.random() < 0.5:
        kind, target = (
            draw.choice([*ONE_OP, network, decoder]),
            drawn_target(draw, [4, 16], range(4096, 65536)),
        )
    else:
        sizes = [int(2 ** (power / 4)) for power in range(64, 88)]
        kind, target = draw.choice([perceptron, classifier]), drawn_target(draw, [16, 32], sizes)
    if draw.random() < 0.5:
        target = load_target(target, {key: draw.choice(values) for key, values in MECHANISMS.items()})
    graph = build(kind, lambda most: draw.randint(1, most))
    key = draw.choice(["cores", "dram.bytes_per_second", "scratchpad.bytes"])
    better = load_target(target, {key: ceil(flatten(target)[key] * draw.choice([1.1, 1.3, 1.5, 2]))})
    return time_program(schedule(graph, better)).cycles / time_program(schedule(graph, target)).cycles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=40)
    cases = parser.parse_args().cases
    for trial, count in (
        (against_every_plan, cases),
        (against_plans_in_whole_blocks, cases),
        (with_more_hardware, 10 * cases),
    ):
        ratios = [trial(random.Random(seed)) for seed in range(count)]
        misses = {seed: round(ratio, 3) for seed, ratio in enumerate(ratios) if ratio > 1.02}
        print(
            f"{trial.__name__}: worst {max(ratios):.3f} of {count} cases; seeds above 1.02: {misses or 'none'}"
        )


if __name__ == "__main__":
    main()
