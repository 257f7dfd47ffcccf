"""Makes a fork wait for one-time work in other threads, whose locks and half-made objects a child would inherit."""

# These two take locks of their own before a fork, which the work that we wait for may need. The last handler
# to be registered runs first, so they are imported before ours is.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_working: list[int] = []  # A thread is listed once for each `delaying_forks` that it is inside.


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads may be inside at once. Another thread's fork waits until none is."""
    with _changed:
        _working.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _working.remove(threading.get_ident())
            _changed.notify_all()


def _wait_for_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_working) <= {threading.get_ident()})


def _start_afresh() -> None:
    global _changed
    _changed = threading.Condition()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_others, after_in_parent=lambda: _changed.release(), after_in_child=_start_afresh
    )
