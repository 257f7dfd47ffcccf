import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npusim
from npusim.ir import F32, Builder, Source, TensorType
from npusim.runtime import Executable
from npusim.runtime.execution.team import TEAM

SHAPE = (300, 500)


def make_executable():
    b = Builder()
    x = b.input("x", SHAPE)
    for _ in range(5):
        x = b.add(b.layer_norm(b.gelu(x)), b.reduce(x, kind="sum", axis=0))
    return Executable(b.build({"y": x}))


def inputs(seed):
    return {"x": np.random.default_rng(seed).standard_normal(SHAPE, np.float32)}


def test_callers_on_any_number_of_threads_get_the_same_bits():
    wanted = [make_executable().run(inputs(seed), threads=1)["y"] for seed in range(4)]
    executable = make_executable()

    def call(seed):
        given = inputs(seed)
        return all(
            np.array_equal(executable.run(given, threads)["y"], wanted[seed]) for threads in [2, 7, 3, 1] * 5
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(4)))


def holds_in_a_child(check):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_forked_child_gets_workers_of_its_own():
    executable = make_executable()
    wanted = executable.run(inputs(0), threads=2)["y"]
    assert holds_in_a_child(
        lambda: (
            np.array_equal(executable.run(inputs(0), threads=2)["y"], wanted)
            and threading.active_count() == 2
        )
    )


@pytest.mark.parametrize("columns", [64, 1 << 18])  # The weights are made by the caller, or by a pool.
def test_a_fork_during_another_threads_first_run_leaves_a_child_that_runs(columns):
    reading, b = threading.Event(), Builder()

    def slowly(box):
        reading.set()
        time.sleep(0.2)
        return np.full([len(indices) for indices in box], 3, np.float32)

    weights = b.constant(Source(TensorType((8, columns), F32), slowly))
    program = npusim.compile(b.build({"y": b.add(b.input("x", (8, 1)), weights)}), passes=[])

    def runs():
        return (program.run({"x": np.ones((8, 1), np.float32)}, threads=2).outputs["y"] == 4).all()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(runs)
        assert reading.wait(60)
        assert holds_in_a_child(runs)
        assert first.result()


def test_idle_workers_go_to_sleep():
    executable, deadline = make_executable(), time.monotonic() + 30
    while not TEAM.awake:
        executable.run(inputs(0), threads=2)
        assert time.monotonic() < deadline
    while TEAM.awake and time.monotonic() < deadline:
        time.sleep(0.005)
    assert not TEAM.awake


@pytest.fixture
def interruptible():
    """A process that was started in the background inherits a SIGINT that is ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_an_interrupt_stops_a_run_within_a_step(interruptible):
    # One step of 2**26 rows, which would take minutes. It marks the state only once it is done.
    b = Builder()
    rows = b.broadcast(b.input("x", (1 << 16,)), shape=(1 << 26, 1 << 16))
    total = b.reduce(b.reduce(rows, kind="sum", axis=1), kind="sum", axis=0)
    executable = Executable(b.build({"done": b.add(b.input("state", (1, 1)), total)}, {"state": "done"}))
    executable.prepare()
    state = np.zeros((1, 1), np.float32)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        executable.run({"x": np.ones(1 << 16, np.float32), "state": state}, threads=2)
    assert state == 0
    np.testing.assert_array_equal(*(make_executable().run(inputs(1), threads)["y"] for threads in (1, 2)))
