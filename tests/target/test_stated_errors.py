"""The errors that targets state are those of today's predictions. `make accuracy` brings them up to date.

Predicting every row takes minutes, so a sample is predicted here, and all by `make test-accuracy`.
"""

from collections import defaultdict
from statistics import mean

import pytest

from benchmarks.calibration import CHIPS, PAGE, stale, stored, table, target_file
from npusim.explore.calibration import hold_out
from npusim.target import load_target, shipped_targets
from npusim.target.evidence import is_as_measured
from npusim.target.keys import stack_names

MAX_FITTED = 12


@pytest.mark.parametrize("name", CHIPS)
def test_stated_errors_follow_from_the_stored_predictions(name):
    target, errors, rows = load_target(target_file(name)), defaultdict(list), stored(name)
    for (row, cycles), held in zip(rows, hold_out([row for row, _ in rows])):
        if held:
            errors[row.work.kind].append(abs(cycles / row.cycles(target.clock_hz) - 1))
    assert is_as_measured(target), "a key has changed; run `make accuracy`, or `make refit`"
    assert {entry.work: (entry.rows, entry.error) for entry in target.calibration.evidence} == {
        kind: (len(found), pytest.approx(mean(found), abs=0.001)) for kind, found in errors.items()
    }


@pytest.mark.parametrize("name", CHIPS)
def test_a_sample_of_each_set_is_still_predicted_as_stored(name):
    sets = defaultdict(list)
    for row, cycles in sorted(stored(name), key=lambda pair: pair[1]):
        sets[row.set].append((row, cycles))
    # Of whole models, only one. Chips that share a set take turns, so that together they cover its formats.
    turn = list(CHIPS).index(name)
    sample = [
        pair
        for rows in sets.values()
        for pair in ([rows[turn % len(rows)]] if rows[0][0].work.model else rows[:: -(-len(rows) // 6)])
    ]
    assert stale(name, sample) == [], "timing or lowering has changed; run `make accuracy`, or `make refit`"


@pytest.mark.parametrize("name", shipped_targets())
def test_a_target_states_errors_only_if_it_was_measured_and_fits_few_numbers(name):
    target = load_target(name)
    fitted = [key for key, source in target.sources.items() if source.startswith("fitted")]
    assert bool(target.calibration.evidence) == bool(fitted) == (name in CHIPS)
    for stack in stack_names(target.stacks) or [""]:
        assert (
            sum(key.startswith(f"stacks.{stack}.") or not key.startswith("stacks.") for key in fitted)
            <= MAX_FITTED
        )


def test_the_manual_shows_the_stored_errors():
    assert table() in PAGE.read_text("utf-8"), "run `make accuracy`"
