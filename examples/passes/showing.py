"""What the examples in this folder print for each program."""

import numpy as np


def show(title, program, inputs):
    """Prints a program's ops, the first values of its output `y` and its cycles. Returns its result."""
    result = program.run(inputs)
    print(f"\n== {title}")
    for line in str(program.graph).splitlines():
        if '"npusim.' in line:
            print(line.partition(" loc(")[0].removeprefix("  "))
    print("values:", np.array2string(result.outputs["y"].reshape(-1)[:6], precision=5))
    print(f"cycles: {result.report.cycles}, DRAM bytes: {result.report.dram_bytes}")
    return result
