"""Timing two contestants in turn, so that both meet the same state of the machine."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

Turn = Callable[[], float]
"""Does the work for a while, and returns the seconds that it takes once."""

ROUNDS = 5
SETTLE_SECONDS = 0.06  # For the other side's workers to stop spinning.


class Ratio(NamedTuple):
    """How many times faster we are: the median over the rounds, and the extremes."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"

    @staticmethod
    def of(ours: Sequence[float], theirs: Sequence[float]) -> "Ratio":
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))

    @staticmethod
    def over(cases: Sequence["Ratio"]) -> "Ratio":
        """The geometric mean of several cases, with the worst and the best."""
        medians = [case.median for case in cases]
        return Ratio(statistics.geometric_mean(medians), min(medians), max(medians))


class Row(NamedTuple):
    work: str
    threads: int
    against: str
    ratio: Ratio
    goal: float | None = None
    note: str = ""


def median_seconds(
    call: Callable[[], object], budget: float = 0.04, clock: Callable[[], float] = time.perf_counter
) -> float:
    times: list[float] = []
    end = clock() + budget
    while len(times) < 3 or clock() < end:
        start = clock()
        call()
        times.append(clock() - start)
    return statistics.median(times)


def take_turns(turns: Sequence[Callable[[], T]], rounds: int, threads: int) -> list[list[T]]:
    """What each contestant's turns returned."""
    results: list[list[T]] = [[] for _ in turns]
    for _ in range(rounds):
        for turn, result in zip(turns, results):
            time.sleep(SETTLE_SECONDS if threads > 1 else 0)
            result.append(turn())
    return results


def milliseconds(*contestants: Sequence[float]) -> str:
    ours, *theirs = (f"{statistics.median(seconds) * 1e3:.3g}" for seconds in contestants)
    return f"{ours} against {', '.join(theirs)} ms"


def race(work: str, ours: Turn, theirs: Turn, threads: int, against: str, goal: float | None) -> Row:
    mine, others = take_turns([ours, theirs], ROUNDS, threads)
    return Row(work, threads, against, Ratio.of(mine, others), goal, milliseconds(mine, others))


def require_agreement(work: str, error: float, allowed: float) -> None:
    if not error <= allowed:
        raise SystemExit(f"{work}: the outputs differ by {error:.2g}, and only {allowed:.2g} is allowed")
