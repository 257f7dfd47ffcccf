"""A uint8 x int8 product becomes an int8 one, and `verify` rejects a shift that forgets the zero point."""

import numpy as np
from showing import show

import npusim
from npusim.ir import I8, I32
from npusim.passes import Plugin, op, rule, rule_pass
from npusim.verify import verify

b = npusim.Builder()
weights = b.constant(np.array([[127, 3], [-128, 5]], np.int8), "weights")
zero_points = b.constant(np.uint8(200), "x_zero"), b.constant(np.int8(-26), "weights_zero")
graph = b.build({"y": b.matmul_integer(b.input("x", (1, 2), "u8"), weights, *zero_points)})
inputs = {"x": np.array([[0, 255]], np.uint8)}

before = show("as written", npusim.compile(graph, passes=[]), inputs)
after = show("shifted, with the column sums as a constant", npusim.compile(graph, passes=["integer"]), inputs)


@rule(op("matmul_integer", "x", "w", "x_zero", "w_zero").given(lambda m: m["x"].dtype is not I8))
def shift_only_the_codes(b, m):
    codes = b.cast(b.sub(b.cast(m["x"], to=I32), 128), to=I8)
    return b.matmul_integer(codes, m["w"], b.cast(m["x_zero"], to=I8), m["w_zero"])


forgetful = Plugin([rule_pass("forgetful_shift", [shift_only_the_codes])])
fault = verify(graph, plugin=[forgetful]).fault
print(f"\nverify blames the pass '{fault.stage}' at '{fault.op}': {fault.reason}")
