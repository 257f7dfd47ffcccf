"""Constants in the layouts that kernels read. Each is made once, and lives while an executable uses it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import TypeAlias
from weakref import WeakValueDictionary

from npusim.ir import Array, Recipe

Progress: TypeAlias = Callable[[int, int], None]
"""Is told the bytes of weights made so far, and their total."""

_PARALLEL_BYTES = 1 << 22  # Below this, starting threads costs more than it saves.


class Weight:
    def __init__(self, recipe: Recipe, make: Callable[[], Array]) -> None:
        self.recipe, self._make = recipe, make
        self._array: Array | None = None
        self._making = Lock()

    def address(self) -> int:
        with self._making:
            if self._array is None:
                self._array = self._make()
                del self._make  # It may refer to a whole plan.
                self.recipe.release()
        return int(self._array.ctypes.data)


_shared: WeakValueDictionary[tuple[Recipe, Hashable], Weight] = WeakValueDictionary()


def shared_weight(recipe: Recipe, layout: Hashable, make: Callable[[], Array]) -> Weight:
    """The one weight for this recipe and layout, so that graphs such as prefill and decode share it."""
    return _shared.setdefault((recipe, layout), Weight(recipe, make))


def make_weights(weights: list[Weight], threads: int, progress: Progress | None) -> list[int]:
    """Their addresses."""
    sizes = [weight.recipe.type.nbytes for weight in weights]
    addresses, done, total = [], 0, sum(sizes)
    with _mapper(threads if total > _PARALLEL_BYTES else 1) as each:
        for size, address in zip(sizes, each(Weight.address, weights)):
            addresses.append(address)
            done += size
            if progress:
                progress(done, total)
    return addresses


@contextmanager
def _mapper(threads: int) -> Iterator[Callable[..., Iterator[int]]]:
    if threads == 1:
        yield map
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
