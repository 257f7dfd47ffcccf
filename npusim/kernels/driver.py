"""Runs a whole plan in one call, sharing each step's chunks among a team of threads.

Each thread is dealt a run of neighbouring chunks, so that it tends to meet the data that it met last time.
It claims its own from the front, then takes the others' from the back. The caller works too, and waits
only for chunks that were claimed: a worker that is asleep or has lost its core holds nobody up.
"""

from collections.abc import Callable
from typing import NamedTuple

from npusim.kernels.codegen.emitter import Emitter, Ptr, Var, emitter_of
from npusim.kernels.codegen.jit import emitted
from npusim.kernels.codegen.vector import I32, I64, MASK, U8, Val
from npusim.kernels.matrix.panels import STRIP

# The operations of a formula, which is four words: operation, then the indices of result and operands.
# Only sizes are divided, and a size over 0 is 0.
ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LOAD = range(7)
_OPERATIONS: tuple[Callable[[Val, Val], Val], ...] = (
    *(Val.__add__, Val.__sub__, Val.__mul__, lambda a, b: b.eq(0).select(0, a // b.max(1)), Val.min, Val.max),
    lambda a, b: emitter_of(a).pointer(a + b, I64)[0],
)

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
_IN_USE = -2  # How many threads the present run has, or 0.
_FINISHED = -1  # How many chunks the workers have finished.

_WAVE = 64  # Chunks dealt to a thread at once. The clock is read between waves.
_SLICE_NS = 50_000_000  # Python gets control back this often, so that it can see Ctrl-C.
_SPIN_NS = 500_000  # A worker stays this long after a run: enough to bridge two calls in a loop.
_SPINS_BEFORE_YIELD = 256
_MOST_FETCHED = 48 << 10  # bytes of each stream, so that all five fit the second-level cache


class Crew(NamedTuple):
    """The address of the team's seats, and those of two functions of the system."""

    seats: Val
    clock: Val
    yielder: Val

    def seat(self, e: Emitter, thread: Val | int) -> Ptr:
        return e.pointer(self.seats + thread * SEAT_BYTES, I64)

    def now(self, e: Emitter) -> Val:
        """Nanoseconds from CPython's monotonic clock, which needs no GIL.

        Up to 3.12 the function returns the time. From 3.13 it stores the time and returns 0.
        """
        cell = e.stack(I64, 1)
        cell[0] = 0
        returned = e.call_at(self.clock, cell.address, returns=I64)
        return cell[0].ne(0).select(cell[0], returned)

    def wait(self, e: Emitter, me: Val, fetched: Var) -> None:
        """Pauses, and meanwhile fetches a little more of this thread's share of the next weights."""
        job = self.seat(e, me)
        weights, apart = e.pointer(job[_WEIGHTS], U8), job[_APART]
        share = apart // job[_THREADS].max(1)
        with e.when(fetched < share.min(_MOST_FETCHED)):
            at = me * share + fetched
            for stream in range(STRIP):
                (weights + (apart * stream + at)).prefetch()
            (weights + (apart * STRIP + at // 2)).prefetch()  # The usual headers are half as long.
        e.pause()
        fetched.set(fetched + 64)

    def work(self, e: Emitter, me: Val) -> Val:
        """Runs chunks until none is left to claim, and gives how many."""
        job, done, other, looking = self.seat(e, me), e.var(0), e.var(me), e.var(e.const(1, MASK))
        for _ in e.repeat(looking.get):
            seat, mine = self.seat(e, other), other.eq(me)
            left = seat.acquire()
            first, end = left >> 32, left & 0xFFFFFFFF
            for has_chunks in e.either(first < end):
                if has_chunks:
                    with e.when(seat.exchange(left, mine.select(left + (1 << 32), left - 1))):
                        e.call_at(job[_CODE], job[_ARGUMENTS], mine.select(first, end - 1), job[_SCRATCH])
                        done.set(done + 1)
                else:
                    other.set((other + 1 < job[_THREADS]).select(other + 1, 0))
                    # Only a claimed chunk keeps the caller from moving on to another job.
                    looking.set((me.eq(0) | done.ne(0)) & other.ne(me))
        return done.get()

    def share(self, e: Emitter, step: Ptr, first: Val, count: Val, threads: Val, scratch_bytes: Val) -> None:
        """Deals out some chunks of a step, works too, and waits for the last."""
        counter, me = self.seat(e, _FINISHED), e.index(0)
        finished = counter.acquire()
        for thread in e.range(threads):
            job = self.seat(e, thread)
            job[_CODE], job[_ARGUMENTS], job[_WEIGHTS], job[_APART] = step[0], step[1], step[3], step[4]
            job[_SCRATCH], job[_THREADS] = e.scratch + thread * scratch_bytes, threads
            job.release(first + count * thread // threads << 32 | first + count * (thread + 1) // threads)
        finished += count - self.work(e, me)
        spins, fetched = e.var(0), e.var(0)
        for _ in e.while_(lambda: counter.acquire().ne(finished)):
            spins.set(spins + 1)
            self.wait(e, me, fetched)
            with e.when((spins % _SPINS_BEFORE_YIELD).eq(0)):
                e.call_at(self.yielder, returns=I32)


class Formulas(NamedTuple):
    cells: Val
    table: Val
    fixed: Val  # How many of them, the first, need working out only once.
    total: Val

    def evaluate(self, e: Emitter, first: Val) -> None:
        cells, value = e.pointer(self.cells, I64), e.var(0)
        for index in e.range(first, self.total):
            formula = e.pointer(self.table, I64) + index * 4
            for operation in e.choose(formula[0], _OPERATIONS):
                value.set(operation(cells[formula[2]], cells[formula[3]]))
            with e.when(cells[formula[1]].ne(value)):  # An unchanged line stays in the workers' caches.
                cells[formula[1]] = value


@emitted
def drive(
    e: Emitter,
    crew: Crew,
    formulas: Formulas,
    steps: Val,
    total: Val,
    status: Val,
    scratch_bytes: Val,
    timed: Val,
) -> None:
    """Goes on from the step and chunk in `status`, until the plan ends, faults or has run for a while.

    Its chunk is the number of threads.
    """
    state, in_use = e.pointer(status, I64), crew.seat(e, _IN_USE)
    index, first, threads = e.var(state[STEP]), e.var(state[CHUNK]), e.var(e.chunk)
    with e.when((index | first).eq(0)):
        formulas.evaluate(e, state[SETTLED])
        state[SETTLED] = formulas.fixed
    with e.when(threads > 1):  # Another Python thread may have the workers.
        threads.set(in_use.exchange(e.index(0), e.chunk).select(e.chunk, 1))
    start = crew.now(e)
    last = e.var(start)
    for _ in e.while_(lambda: (index < total) & state[FAULT].eq(0) & (last - start < _SLICE_NS)):
        step = e.pointer(steps, I64) + index * STEP_WORDS
        count = (step[2] - first).min(threads * _WAVE)
        for shared in e.either(threads.min(count) > 1):
            if shared:
                crew.share(e, step, first.get(), count, threads.min(count), scratch_bytes)
            else:
                for chunk in e.range(first.get(), first + count):
                    e.call_at(step[0], step[1], chunk, e.scratch)
        ended, time = first + count >= step[2], crew.now(e)
        index.set(index + ended.to(I64))
        first.set(ended.select(0, first + count))
        with e.when(timed.ne(0)):
            step[5] = step[5] + (time - last)
        last.set(time)
    with e.when(threads > 1):
        in_use.release(e.index(0))
    state[STEP], state[CHUNK] = index, first


@emitted
def serve(e: Emitter, crew: Crew) -> None:
    """The waking life of the worker whose number is the chunk: it returns once no run has wanted it for a while."""
    me, wanted, spins, fetched = e.chunk, e.var(crew.now(e)), e.var(0), e.var(0)
    time, worked = e.var(wanted.get()), e.var(e.const(0, MASK))
    for _ in e.repeat(lambda: time - wanted <= _SPIN_NS):
        done = crew.work(e, me)
        with e.when(done.ne(0)):
            crew.seat(e, _FINISHED).increase(done)
            for variable, value in ((worked, 1), (spins, 0), (fetched, 0)):
                variable.set(value)
        with e.when(done.eq(0)):
            crew.wait(e, me, fetched)
            spins.set(spins + 1)
            with e.when((spins % _SPINS_BEFORE_YIELD).eq(0)):
                time.set(crew.now(e))
                wanted.set((worked | (crew.seat(e, _IN_USE).acquire() > me)).select(time, wanted))
                worked.set(0)
                e.call_at(crew.yielder, returns=I32)
