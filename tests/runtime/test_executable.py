import gc
import pickle
import re
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.errors import NpusimError
from npusim.ir import F32, I32, Builder, Extent, Source, TensorType
from npusim.kernels.codegen.jit import Kernel, all_kernels
from npusim.runtime import Executable
from npusim.runtime.execution.arena import allocate
from npusim.runtime.planning.arguments import Allocation
from npusim.testing import assert_agrees
from npusim.testing.strategies import KINDS, graphs

MATRIX = ("matmul", "conv", "attention", "linear", "quantize", "dequantize", "matmul_integer", "conv_integer")


@given(graphs([kind for kind in KINDS if kind not in MATRIX]))
def test_drawn_graphs_stay_within_their_bounds(graph):
    assert_agrees(graph)


def test_warm_knows_every_kernel():
    listed = all_kernels()
    ours = [x for x in gc.get_objects() if type(x) is Kernel and x._function.__module__.startswith("npusim.")]
    assert set(ours) <= set(listed)
    assert len({kernel.key for kernel in listed}) == len(listed) > 200


def doubler(shape=(2, 3), dtype=F32):
    b = Builder()
    x = b.input("tokens", shape, dtype)
    y = b.add(x, x)
    return Executable(b.build({"y": y, "again": y, "same": x, "one": b.scalar(1, dtype)}))


def test_outputs_share_no_memory():
    executable, x = doubler(), np.ones((2, 3), np.float32)
    first, second = executable.run({"tokens": x}), executable.run({"tokens": 5 * x})
    arrays = [x, *first.values(), *second.values()]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])
    assert [array.max() for array in arrays] == [1, 2, 2, 1, 1, 10, 10, 5, 1]


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, np.ndarray.tolist, lambda x: x.astype(">f4"), lambda x: x.astype(float)]
)
def test_an_input_may_come_in_another_form(convert):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(doubler().run({"tokens": convert(x)})["y"], 2 * x)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([1, 2], {}, "must be a dict from names to arrays"),
        ({}, {}, "no values were given for the inputs 'tokens' (i32[n<=4])"),
        ({"token": [1]}, {}, "did you mean 'tokens'?"),
        ({"tokens": [[1] * 4]}, {}, "has the shape [1, 4]; expected [4]"),
        ({"tokens": [1]}, {"extents": {"n": 2}}, "expected [2], or up to [4]"),
        ({"tokens": [1.5] * 4}, {}, "holds float64; expected int32"),
        ({"tokens": [1 << 31] * 4}, {}, "outside the range of int32"),
        ({"tokens": [[1], [1, 2]]}, {}, "not a rectangular array"),
        ({"tokens": [1] * 4}, {"extents": {"n": 5}}, "must be from 1 to 4"),
        ({"tokens": [1] * 4}, {"threads": 0}, "threads is 0"),
    ],
)
def test_bad_input_is_refused(inputs, options, message):
    with pytest.raises(NpusimError, match=re.escape(message)):
        doubler((Extent(4, "n"),), I32).run(inputs, **options)


def test_inputs_may_come_straight_from_an_npz_file(tmp_path):
    x = np.arange(100_000, dtype=np.float32)
    np.savez(tmp_path / "inputs.npz", tokens=x)
    with np.load(tmp_path / "inputs.npz") as inputs:
        np.testing.assert_array_equal(doubler(x.shape).run(inputs)["y"], 2 * x)


def test_an_executable_that_has_run_can_be_pickled():
    executable, inputs = doubler(()), {"tokens": 4.0}
    executable.run(inputs)
    assert pickle.loads(pickle.dumps(executable)).run(inputs)["y"] == 8


def test_weights_are_made_once_at_first_run_shared_and_then_freed():
    made = []

    def fetch(box):
        made.append(weakref.ref(array := np.ones(1000, np.float32)))
        return array

    def user(source):
        b = Builder()
        return Executable(b.build({"y": b.add(b.input("x", ()), b.constant(source))}))

    source, progress = Source(TensorType((1000,), F32), fetch), []
    first, second = user(source), user(source)
    assert not made
    first.prepare(progress=lambda *told: progress.append(told))
    assert [executable.run({"x": 2})["y"][-1] for executable in (first, second, first)] == [3, 3, 3]
    assert (len(made), progress) == (1, [(4000, 4000)])
    del first, second
    gc.collect()
    assert made[0]() is None


def test_constant_expressions_leave_the_plan_and_elementwise_ops_fuse():
    b, table = Builder(), np.linspace(0, 1, 600, dtype=np.float32).reshape(2, 300)
    x = b.input("x", (2, 300))
    y = b.gelu(b.mul(b.layer_norm(x), b.softmax(b.exp(b.constant(table)))))
    graph = b.build({"y": y})
    assert_agrees(graph)
    assert [step.kernel for step in Executable(graph).profile({"x": table})] == ["normalise(True)"]


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 20), st.integers(0, 6)), max_size=60))
def test_buffers_that_live_at_once_never_overlap(requests):
    buffers = []
    for size, first, life in requests:
        buffers.append(buffer := Allocation(size))
        buffer.first, buffer.last = first, first + life
    offsets, total = allocate(buffers)
    for index, a in enumerate(buffers):
        assert offsets[a] % 64 == 0 and offsets[a] + a.size <= total
        for b in buffers[:index]:
            apart = offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]
            assert apart or a.last < b.first or b.last < a.first


def test_a_long_chain_reuses_two_buffers():
    b = Builder()
    x = b.input("x", (100, 100))
    for _ in range(50):
        x = b.softmax(x)
    assert 2 * 40_000 <= Executable(b.build({"y": x})).prepare().arena_bytes < 3 * 40_000
