"""The loops of a routine as runs of equal rounds. In a round, each core that still has a tile does one."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.limits import MAX_UNLIKE_TILES
from npusim.ops.tiling import SUMMED, Ranges, Tiling, valid_size
from npusim.tiles import Loop, Routine


class Team(NamedTuple):
    """Cores whose tiles all cost the same."""

    cores: Mapping[str, int]
    """How many they are along each dimension."""
    ranges: Ranges
    """The tile of the first of them."""
    looks: Mapping[str, Hashable]
    """For each dimension, what the cost of that tile depends on."""


_Run = tuple[int, list[tuple[int, int]]]  # so many rounds of: (cores, where the first one's tile starts)


class Rounds:
    def __init__(self, tiling: Tiling, routine: Routine, extents: Mapping[str, int]) -> None:
        self.tiling, self.extents = tiling, extents
        loops = {item.dim for item in routine.walk() if isinstance(item, Loop)}
        self._windows = {
            dim: [(axis, valid_size(size, extents)) for axis, size in tiling.windows[dim]] for dim in loops
        }
        self._banded = tiling.band_dim if SUMMED in loops else None
        self._known: dict[Hashable, list[_Run]] = {}

    def of(self, loop: Loop, teams: Sequence[Team]) -> Iterator[tuple[int, list[Team]]]:
        """Each run of rounds: its length, and the cores at work in it."""
        pending = [(team, self._runs(loop, team.ranges)[::-1]) for team in teams]
        while pending := [entry for entry in pending if entry[1]]:
            length, working = min(runs[-1][0] for _, runs in pending), []
            for team, runs in pending:
                left, tiles = runs.pop()
                working += [self._inside(team, loop, cores, start) for cores, start in tiles]
                if left > length:  # under a causal mask, cores have different numbers of tiles
                    passed = length * loop.step * loop.cores
                    runs.append((left - length, [(cores, start + passed) for cores, start in tiles]))
            yield length, working

    def _inside(self, team: Team, loop: Loop, cores: int, start: int) -> Team:
        tile = loop.tile(start, self.tiling, self.extents)
        covers = ((axis.cover(tile), size) for axis, size in self._windows[loop.dim])
        look = tuple(max(0, min(cover.stop, size) - max(cover.start, 0)) for cover, size in covers)
        spread = {**team.cores, loop.dim: cores} if cores > 1 else team.cores
        return Team(spread, {**team.ranges, loop.dim: tile}, {**team.looks, loop.dim: look})

    def _runs(self, loop: Loop, ranges: Ranges) -> list[_Run]:
        """The loop's tiles, dealt out to its cores."""
        starts = loop._replace(cores=1).starts(self.tiling, ranges, self.extents, 0)
        if (key := (loop.dim, loop.cores, starts.start, starts.stop, starts.step)) in self._known:
            return self._known[key]
        runs: list[_Run] = []
        index = 0
        for count in self._alike(loop, starts):
            while count:
                dealt = index % loop.cores
                whole = 0 if dealt else count // loop.cores
                taken = whole * loop.cores or min(count, loop.cores - dealt)
                if dealt:
                    runs[-1][1].append((taken, starts[index]))
                else:
                    runs.append((whole or 1, [(min(taken, loop.cores), starts[index])]))
                index, count = index + taken, count - taken
        return self._known.setdefault(key, runs)

    def _alike(self, loop: Loop, starts: range) -> list[int]:
        """How many tiles in a row cost the same. Only those at an edge differ from the rest."""

        def at_edge(index: int) -> bool:
            part = loop.tile(starts[index], self.tiling, self.extents)
            covers = ((axis.cover(part), size) for axis, size in self._windows[loop.dim])
            clipped = any(cover.start < 0 or cover.stop > size for cover, size in covers)
            return clipped or len(part) < loop.step or loop.dim == self._banded

        first, stop = 0, len(starts)
        while first < stop and at_edge(first) and first <= MAX_UNLIKE_TILES:
            first += 1
        while first < stop and at_edge(stop - 1) and len(starts) - stop <= MAX_UNLIKE_TILES:
            stop -= 1
        if first + len(starts) - stop > MAX_UNLIKE_TILES:
            raise NpusimError(f"the loop over {loop.dim} has more than {MAX_UNLIKE_TILES:,} unlike tiles")
        return [1] * first + [stop - first] + [1] * (len(starts) - stop)
