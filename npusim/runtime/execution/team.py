"""The worker threads. They spin in compiled code while there is work about, and sleep otherwise."""

import ctypes
import os
import sys
import threading
from typing import Any

import numpy as np

from npusim.kernels import driver
from npusim.kernels.memory import aligned_empty

MAX_THREADS = 256


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


CLOCK = _address(
    ctypes.pythonapi["PyTime_MonotonicRaw" if sys.version_info >= (3, 13) else "_PyTime_GetMonotonicClock"]
)
if sys.platform == "win32":
    YIELDER = _address(ctypes.windll.kernel32.SwitchToThread)
else:
    YIELDER = _address(ctypes.CDLL(None).sched_yield)


class Team:
    """The process's workers, numbered from 1, and the memory through which they get their chunks."""

    def __init__(self) -> None:
        self._memory = aligned_empty(driver.TEAM_HEADER_BYTES + MAX_THREADS * driver.SEAT_BYTES)
        self.crew = self._memory.ctypes.data + driver.TEAM_HEADER_BYTES, CLOCK, YIELDER
        self.reset()

    def reset(self) -> None:
        """Forgets all workers, as a forked child must."""
        self._memory[:] = 0
        self._gates: dict[int, threading.Event] = {}
        self.awake: set[int] = set()

    def wake(self, threads: int) -> None:
        """Lets the workers of a run on `threads` threads go. The run need not wait for them."""
        for number in range(1, threads):
            gate = self._gates.get(number) or self._hire(number)
            if not gate.is_set():
                gate.set()

    def _hire(self, number: int) -> threading.Event:
        serve, gate = driver.serve.entry, threading.Event()
        arguments = np.array(self.crew, np.int64).tobytes()

        def live() -> None:
            while True:
                gate.wait()
                gate.clear()  # Before serving, so that a call that comes as the worker leaves is not lost.
                self.awake.add(number)
                serve(arguments, number, 0)
                self.awake.discard(number)

        if self._gates.setdefault(number, gate) is gate:  # Another Python thread may be hiring too.
            threading.Thread(target=live, name=f"npusim-{number}", daemon=True).start()
        return self._gates[number]


TEAM = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TEAM.reset)
