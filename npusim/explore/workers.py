"""Where the designs are computed: here, in local processes, or on a Dask cluster."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Thread
from typing import Any

from npusim.errors import NpusimError

CONNECT_SECONDS = 10

Workers = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
"""Gives the result of some work on each of some tasks, as soon as it is ready."""


def workers(jobs: int | None, scheduler: str | None, tasks: int) -> AbstractContextManager[Workers]:
    """Workers for about this many tasks in all. Leaving the context drops what they have not finished."""
    from loky import cpu_count

    if scheduler:
        return _cluster(scheduler)
    return _processes(count) if (count := min(jobs or cpu_count(), tasks)) > 1 else nullcontext(map)


@contextmanager
def _processes(jobs: int) -> Iterator[Workers]:
    # Unlike multiprocessing's, loky's workers neither fork our threads nor run the user's script again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(jobs, initializer=_follow_parent, initargs=(os.getpid(),))
    try:
        yield lambda work, tasks: (
            done.result() for done in as_completed([pool.submit(work, x) for x in tasks])
        )
    except BrokenExecutor:
        raise NpusimError("a worker died, perhaps for lack of memory; resume with fewer --jobs") from None
    finally:
        pool.shutdown(kill_workers=True)


def _follow_parent(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends when that is killed, which loky's workers do not."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # elsewhere an orphan keeps the number of its parent
        Thread(target=watch, daemon=True).start()


@contextmanager
def _cluster(address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError:
        raise NpusimError("--scheduler needs Dask; run `pip install '.[dask]'` in npusim's folder") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NpusimError(f"no Dask scheduler answers at {address}: {error}") from None

    def completed(work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        # The scheduler repeats a dead worker's tasks, finished ones too unless their futures are released.
        futures = client.map(work, tasks, pure=False)
        for future, result in distributed.as_completed(futures, loop=client.loop, with_results=True):
            future.release()
            yield result

    with client:
        try:
            yield completed
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            raise NpusimError(f"the cluster gave up on some designs ({error}); run again to resume") from None
