import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.errors import NpusimError
from npusim.schedule import schedule
from npusim.target.strategies import targets
from npusim.tiles import from_text, to_text, unroll
from npusim.timing import time_program
from tests.schedule.workloads import workloads
from tests.timing.toy import PINS, SAMPLES, linear, toy

SAMPLE = (SAMPLES / "toy.tiles").read_text()
GRAPH, TARGET = linear(), toy()


def load(text):
    return from_text(text, GRAPH, TARGET, "toy.tiles")


def test_the_sample_is_what_the_scheduler_writes_and_what_the_manual_shows():
    assert to_text(schedule(GRAPH, TARGET, PINS)) == SAMPLE
    assert SAMPLE in (SAMPLES.parents[1] / "docs/tiles.md").read_text()


@settings(max_examples=25)
@given(workloads(), targets())
def test_text_round_trips(graph, target):
    program = schedule(graph, target)
    again = from_text(to_text(program), graph, target)
    assert to_text(again) == to_text(program)
    assert time_program(again) == time_program(program)


def test_an_edit_is_timed_as_written():
    # With one slot, the second weights wait for the first product: 10 cycles of latency and 128 of work.
    single = SAMPLE.replace("token in1.free 2", "token in1.free 1")
    assert time_program(load(single)).cycles == time_program(load(SAMPLE)).cycles + 138


def test_how_the_file_is_saved_does_not_matter():
    messy = "\ufeff" + SAMPLE.upper().replace('"FC"', '"fc"').replace("  ", "\t").replace("\n", " \r\n\r\n")
    assert to_text(load(messy)) == SAMPLE


def test_a_wait_that_nothing_answers_is_a_deadlock():
    program = load(SAMPLE.replace("load in0 signal in0.full", "load in0"))
    assert [one.starved for one in unroll(program) if one.starved] == [("in0.full",)]
    with pytest.raises(NpusimError, match=r"deadlock: `sync matrix wait in0\.full`"):
        time_program(program)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SAMPLE, "", ":1: expected the header"),
        ("tiles 2", "tiles 3", ":1: .*upgrade npusim"),
        ("tiles 2", 'tiles 2\nsplit "fc"', ":2: the graph has no composite"),
        ("tiles 2", 'tiles 2\njoin "fc"', ":2: the graph has no concat"),
        ("scratchpad 8192", "scratchpad 8k", ":4: expected the bytes"),
        ("for n", "for x", ":14: 'x' is not a dimension"),
        ("step 16", "step 16 cores 2", ":14: the routine needs 2 cores"),
        ("for n step 16", "for k step 16 cores 2", ":14: .* need one core"),
        ("fetch in1", "fecth in1", ":15: .*did you mean 'fetch'"),
        ("fetch in1", "fetch in0", ":15: 'in0' is not a constant operand"),
        ("wait in1.free", "wait in1.fre", ":15: .*did you mean 'in1.free'"),
        ("run matmul", "run vector", ":16: 'vector' is not a stage"),
        ("store out0", "stream", ":17: .*cannot be in a loop"),
        ("  end\n", "", ":19: expected a command or `end`"),
        ('"fc"', '"other"', ":20: expected the step of 'fc'"),
        (" in1@0", "", ":20: the buffer in1 has no address"),
        ("in1@0", "in1@0 keep out0 scratchpad@0", ":20: out0 is an output"),
        ('step "fc"', "#", "0 steps, but the graph needs 1"),
        ("  for n step 16\n", "for n step 1\n" * 99, "past the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named_with_its_line(old, new, message):
    with pytest.raises(NpusimError, match=message):
        load(SAMPLE.replace(old, new))


WORDS = SAMPLE.replace("\n", " \n ").split(" ")
EDITS = st.tuples(
    st.integers(0, len(WORDS) - 1), st.sampled_from([*WORDS, "9" * 30, '"\\']) | st.text(max_size=4)
)


@settings(max_examples=300)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_any_edit_is_refused_or_gives_a_program_that_round_trips(edits):
    text, program = " ".join(dict(edits).get(index, word) for index, word in enumerate(WORDS)), None
    try:
        program = load(text)
    except NpusimError as error:
        assert str(error).startswith("toy.tiles:")
    if program:
        assert to_text(load(to_text(program))) == to_text(program)
        with contextlib.suppress(NpusimError):  # a deadlock
            assert time_program(program).cycles >= TARGET.launch_cycles
