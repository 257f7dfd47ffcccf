"""Races a model file with several runtimes, each in a process of its own."""

import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import npusim
from benchmarks.contest import ROUNDS, Ratio, Row, median_seconds, milliseconds, require_agreement, take_turns
from benchmarks.peers import Peers, largest_error, relative_error
from npusim.ir import Array

# Two right runs of a quantised model differ by its quantisation noise, once any code falls the other way.
QUANTISATION_NOISE = 0.25


class Entry(NamedTuple):
    path: Path
    program: npusim.Program
    inputs: dict[str, Array]


def times(
    peers: Peers, entry: Entry, contestants: dict[str, float | None], threads: int
) -> list[list[float]]:
    """Ours, then each contestant's, or NaN if it fails. Its outputs must be within the given error of ours."""
    path, program, inputs = entry
    ours = np.concatenate([x.ravel() for x in program.run(inputs, threads).outputs.values()])
    # On one thread, CPU time leaves out whatever else the machine is doing.
    clock = time.process_time if threads == 1 else time.perf_counter
    turns = [partial(median_seconds, partial(program.run, inputs, threads), clock=clock)]
    with ExitStack() as stack:
        for name, allowed in contestants.items():
            peer = stack.enter_context(peers.start())
            try:
                theirs = np.concatenate([x.ravel() for x in peer(name, str(path), inputs, threads)])
            except SystemExit as failure:
                print(f"{path.name}: {failure}", file=sys.stderr)
                turns.append(partial(float, "nan"))
                continue
            if allowed is not None:
                error = relative_error if allowed == QUANTISATION_NOISE else largest_error
                require_agreement(f"{path.name} on {name}", error(ours, theirs), allowed)
            turns.append(partial(peer, "turn", clock))
        return take_turns(turns, ROUNDS, threads)


def against_the_faster(
    peers: Peers, work: str, entry: Entry, threads: int, goal: float, allowed: float
) -> Row:
    """Of OpenVINO and ONNX Runtime."""
    ours, *theirs = times(peers, entry, {"OpenVino": allowed, "OnnxRuntime": allowed}, threads)
    ratio = Ratio.of(ours, theirs[np.nanargmin(np.median(theirs, axis=1))])
    return Row(work, threads, "OpenVINO, ONNX Runtime", ratio, goal, milliseconds(ours, *theirs))
