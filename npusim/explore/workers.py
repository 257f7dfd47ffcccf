"""Where the designs are computed: here, in local processes, or on a Dask cluster."""

import os
import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from threading import Thread
from typing import TypeVar

from npusim.errors import NpusimError

CONNECT_SECONDS = 10

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def completed(
    work: Callable[[_Task], _Result], tasks: Sequence[_Task], jobs: int | None, scheduler: str | None
) -> Generator[_Result]:
    """The result of each task, as soon as it is ready. Closing the generator drops the rest."""
    from loky import cpu_count

    if scheduler:
        yield from _on_cluster(work, tasks, scheduler)
    elif (processes := min(jobs or cpu_count(), len(tasks))) > 1:
        yield from _in_processes(work, tasks, processes)
    else:
        yield from map(work, tasks)


def _in_processes(work: Callable[[_Task], _Result], tasks: Sequence[_Task], jobs: int) -> Iterator[_Result]:
    # Unlike multiprocessing's, loky's workers neither fork our threads nor run the user's script again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(jobs, initializer=_follow_parent, initargs=(os.getpid(),))
    try:
        for future in as_completed([pool.submit(work, task) for task in tasks]):
            yield future.result()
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


def _on_cluster(work: Callable[[_Task], _Result], tasks: Sequence[_Task], address: str) -> Iterator[_Result]:
    try:
        import distributed
    except ImportError:
        raise NpusimError("--scheduler needs Dask; run `pip install '.[dask]'` in npusim's folder") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NpusimError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        # The scheduler repeats a dead worker's tasks, finished ones too unless their futures are released.
        futures = client.map(work, tasks, pure=False)
        try:
            for future, result in distributed.as_completed(futures, loop=client.loop, with_results=True):
                future.release()
                yield result
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            raise NpusimError(f"the cluster gave up on some designs ({error}); run again to resume") from None
