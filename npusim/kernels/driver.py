"""Runs a whole plan in one call, sharing each step's chunks among a team of threads.

Each thread is dealt a run of neighbouring chunks, so that it tends to meet the data that it met last time.
It claims its own from the front, then takes the others' from the back. The caller works too, and waits
only for chunks that were claimed: a worker that is asleep or has lost its core holds nobody up.
"""

from npusim.kernels.codegen.intrinsics import (
    acquire,
    as_i64,
    call,
    give_way,
    increase,
    now,
    pause,
    prefetch,
    release,
    replace,
)
from npusim.kernels.codegen.jit import helper, kernel
from npusim.kernels.matrix.panels import STRIP

# The operations of a formula, which is four words: operation, then the indices of result and operands.
ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LOAD = range(7)

# A step is six words: its kernel, its arguments, its number of chunks, where the next quantised weights start
# and how far apart their streams are, and the time spent in it.
STEP_WORDS = 6

# The words of a run's status. A kernel stops the run by setting FAULT, and may say more in DETAIL.
# SETTLED counts the leading formulas that need not be worked out again.
STEP, CHUNK, FAULT, DETAIL, SETTLED = STATUS = range(5)

# A team is a row of seats, one for each thread, each on cache lines of its own. A seat holds the
# chunks left (first << 32 | end) and the job that they belong to.
SEAT_BYTES = 128
_CODE, _ARGUMENTS, _SCRATCH, _THREADS, _WEIGHTS, _APART = range(1, 7)
# Two more such places come before the seats.
TEAM_HEADER_BYTES = 2 * SEAT_BYTES
_IN_USE = -2 * SEAT_BYTES  # How many threads the present run has, or 0.
_FINISHED = -SEAT_BYTES  # How many chunks the workers have finished.

_WAVE = 64  # Chunks dealt to a thread at once. The clock is read between waves.
_SLICE_NS = 50_000_000  # Python gets control back this often, so that it can see Ctrl-C.
_SPIN_NS = 500_000  # A worker stays this long after a run: enough to bridge two calls in a loop.
_SPINS_BEFORE_YIELD = 256
_MOST_FETCHED = 48 << 10  # bytes of each stream, so that all five fit the second-level cache


@helper
def _evaluate(words: int, formulas: int, count: int) -> None:
    cell = as_i64(words)
    for index in range(count):
        formula = as_i64(formulas + 32 * index)
        operation, a, b = formula[0], cell[formula[2]], cell[formula[3]]
        if operation == ADD:
            value = a + b
        elif operation == MULTIPLY:
            value = a * b
        elif operation == SUBTRACT:
            value = a - b
        elif operation == DIVIDE:
            value = a // b
        elif operation == MINIMUM:
            value = min(a, b)
        elif operation == MAXIMUM:
            value = max(a, b)
        else:
            value = as_i64(a + b)[0]
        if cell[formula[1]] != value:  # An unchanged line stays in the workers' caches.
            cell[formula[1]] = value


@helper
def _wait(team: int, me: int, fetched: int) -> int:
    """Pauses, and meanwhile fetches a little more of this thread's share of the next weights."""
    job = as_i64(team + me * SEAT_BYTES)
    apart = job[_APART]
    share = apart // max(1, job[_THREADS])
    if fetched < min(share, _MOST_FETCHED):
        at = me * share + fetched
        for stream in range(STRIP):
            prefetch(job[_WEIGHTS] + stream * apart + at)
        prefetch(job[_WEIGHTS] + STRIP * apart + at // 2)  # The usual headers are half as long.
    pause()
    return fetched + 64


@helper
def _work(team: int, me: int) -> int:
    """Runs chunks until none is left to claim, and returns how many."""
    job = as_i64(team + me * SEAT_BYTES)
    done, other = 0, me
    while True:
        seat = team + other * SEAT_BYTES
        left = acquire(seat)
        first, end = left >> 32, left & 0xFFFFFFFF
        if first < end:
            mine = other == me
            if replace(seat, left, left + (1 << 32) if mine else left - 1):
                call(job[_CODE], job[_ARGUMENTS], first if mine else end - 1, job[_SCRATCH])
                done += 1
        elif me and not done:
            return 0  # Only a claimed chunk keeps the caller from moving on to another job.
        else:
            other = other + 1 if other + 1 < job[_THREADS] else 0
            if other == me:
                return done


@kernel
def drive(
    threads: int,
    scratch: int,
    scratch_bytes: int,
    words: int,
    formulas: int,
    formula_count: int,
    fixed_formulas: int,
    steps: int,
    step_count: int,
    status: int,
    team: int,
    clock: int,
    yielder: int,
    timed: int,
) -> None:
    """Goes on from the step and chunk in `status`, until the plan ends, faults or has run for a while."""
    state = as_i64(status)
    index, first = state[STEP], state[CHUNK]
    if index == 0 and first == 0:
        _evaluate(words, formulas + 32 * state[SETTLED], formula_count - state[SETTLED])
        state[SETTLED] = fixed_formulas
    if threads > 1 and not replace(team + _IN_USE, 0, threads):
        threads = 1  # Another Python thread has the workers.
    start = last = now(clock)
    while index < step_count and not state[FAULT] and last - start < _SLICE_NS:
        step = as_i64(steps + 8 * STEP_WORDS * index)
        count = min(step[2] - first, _WAVE * threads)
        sharers = min(threads, count)
        if sharers > 1:
            finished = acquire(team + _FINISHED)
            for thread in range(sharers):
                job = as_i64(team + thread * SEAT_BYTES)
                job[_CODE], job[_ARGUMENTS] = step[0], step[1]
                job[_SCRATCH], job[_THREADS] = scratch + thread * scratch_bytes, sharers
                job[_WEIGHTS], job[_APART] = step[3], step[4]
                begin, end = first + count * thread // sharers, first + count * (thread + 1) // sharers
                release(team + thread * SEAT_BYTES, begin << 32 | end)
            finished += count - _work(team, 0)
            spins = fetched = 0
            while acquire(team + _FINISHED) != finished:
                spins += 1
                fetched = _wait(team, 0, fetched)
                if spins % _SPINS_BEFORE_YIELD == 0:
                    give_way(yielder)
        else:
            for chunk in range(first, first + count):
                call(step[0], step[1], chunk, scratch)
        first += count
        if first >= step[2]:
            index, first = index + 1, 0
        time = now(clock)
        if timed:
            step[5] += time - last
        last = time
    if threads > 1:
        release(team + _IN_USE, 0)
    state[STEP], state[CHUNK] = index, first


@kernel
def serve(me: int, team: int, clock: int, yielder: int) -> None:
    """A worker's waking life: returns once no run has wanted it for a while."""
    wanted = now(clock)
    worked, fetched = False, 0
    while True:
        for _ in range(_SPINS_BEFORE_YIELD):
            done = _work(team, me)
            if done:
                increase(team + _FINISHED, done)
                worked, fetched = True, 0
                break
            fetched = _wait(team, me, fetched)
        else:
            time = now(clock)
            if worked or acquire(team + _IN_USE) > me:
                wanted, worked = time, False
            elif time - wanted > _SPIN_NS:
                return
            give_way(yielder)
