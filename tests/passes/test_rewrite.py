import sys

import numpy as np
import pytest

from npusim import NpusimError
from npusim.ir import Builder, verify_graph
from npusim.ir.rewrite import Rule, Stats, either, op, rewrite, rule, scalar
from tests.passes.helpers import assert_close, compiled, graph_of


@rule(op("add", op("neg", "x"), "y"))
def subtract(b, m):
    return b.sub(m["y"], m["x"])


def kinds(graph):
    verify_graph(graph)
    return [op.kind for op in graph.ops]


@pytest.mark.parametrize("build", [lambda b, x, y: b.add(b.neg(x), y), lambda b, x, y: b.add(y, b.neg(x))])
def test_commutative_operands_match_in_both_orders(build):
    graph = graph_of(build, x=(3,), y=(3,))
    result = rewrite(graph, [subtract])
    assert kinds(result) == ["sub"]
    assert kinds(graph) == ["neg", "add"]
    assert_close(graph, result)


def test_other_operands_keep_their_order_and_an_idle_rewrite_returns_its_graph():
    graph = graph_of(lambda b, x, y: b.sub(y, b.neg(x)), x=(3,), y=(3,))
    assert rewrite(graph, [Rule("never", op("sub", op("neg", "x"), "y"), lambda b, m: m["x"])]) is graph


def test_a_name_that_appears_twice_is_one_value():
    doubled = Rule("doubled", op("add", "x", "x"), lambda b, m: b.mul(m["x"], 2))
    graph = graph_of(lambda b, x, y: (b.add(x, x), b.add(x, y)), x=(3,), y=(3,))
    assert kinds(rewrite(graph, [doubled])) == ["mul", "add"]


@pytest.mark.parametrize("other_use", [lambda b, inner: inner, lambda b, inner: b.exp(inner)])
def test_a_value_that_escapes_stops_a_rule_unless_it_is_shared(other_use):
    graph = graph_of(lambda b, x: (b.add(inner := b.neg(x), x), other_use(b, inner)), x=(3,))
    stats = Stats()
    assert rewrite(graph, [subtract], stats=stats) is graph
    assert stats.missed == {("subtract", "add"): "the result of neg 'neg' is also used elsewhere"}
    sharing = Rule("sharing", op("add", op("neg", "x", shared=True), "y"), subtract.replace)
    assert kinds(rewrite(graph, [sharing]))[:2] == ["neg", "sub"]


def test_a_rule_fires_once_a_later_rewrite_has_removed_the_other_reader():
    graph = graph_of(lambda b, x: (b.add(inner := b.neg(x), x), b.abs(inner)), x=(3,))
    unsigned = Rule("unsigned", op("abs", op("neg", "x", shared=True)), lambda b, m: b.abs(m["x"]))
    stats = Stats()
    assert kinds(rewrite(graph, [subtract, unsigned], stats=stats)) == ["sub", "abs"]
    assert (stats.counts, stats.missed) == ({"subtract": 1, "unsigned": 1}, {})


def test_a_check_gives_its_reason():
    def check(m):
        return None if m.number("n") == 2 else f"the power is {m.number('n')}"

    squaring = Rule("squaring", op("pow", "x", scalar("n")), lambda b, m: b.mul(m["x"], m["x"]), check)
    stats = Stats()
    graph = graph_of(lambda b, x: (b.pow(x, 2), b.pow(x, 3)), x=(3,))
    assert kinds(rewrite(graph, [squaring], stats=stats)) == ["mul", "pow"]
    assert stats.missed == {("squaring", "pow.1"): "the power is 3.0"}


@pytest.mark.parametrize(
    ("wanted", "held", "fits"),
    [(0, 1e-12, False), (1, 1 + 2**-23, False), (2**0.5, 1.4142135, True), (2**0.5, 1.4142, False)],
)
def test_numbers_match_to_their_last_place(wanted, held, fits):
    graph = graph_of(lambda b, x: b.add(x, held), x=(3,))
    assert (rewrite(graph, [Rule("drop", op("add", "x", wanted), lambda b, m: m["x"])]) is not graph) == fits


def test_names_and_sources_survive():
    b = Builder()
    x = b.input("x", (3,))
    with b.at("first", ["a", "b"]):
        inner = b.neg(x)
    with b.at("second"):
        y = b.add(inner, x)
    longer = Rule("longer", subtract.pattern, lambda b, m: b.sub(m["y"], b.mul(m["x"], 1)))
    result = rewrite(b.build({"y": y}), [longer])
    sources = ("a", "b", "second")
    assert [(op.name, op.sources) for op in result.ops] == [("second.mul", sources), ("second", sources)]
    assert result.outputs["y"].name == y.name


@pytest.mark.parametrize(
    "replace",
    [
        lambda b, m: b.add(m["y"], m["x"]),
        lambda b, m: b.add(b.add(m["x"], 0), m["y"]),
        lambda b, m: m.root.result,
    ],
)
def test_a_rule_that_never_ends_is_named(replace):
    graph = graph_of(lambda b, x, y: b.add(x, y), x=(3,), y=(3,))
    with pytest.raises(NpusimError, match=r"does not converge at add .*restless"):
        rewrite(graph, [Rule("restless", op("add", "x", "y"), replace)])


@pytest.mark.parametrize("replace", [lambda b, m: None, lambda b, m: b.cast(m["x"], to="f16")])
def test_a_replacement_must_have_the_type_of_the_root(replace):
    graph = graph_of(lambda b, x: b.neg(x), x=(3,))
    with pytest.raises(NpusimError, match=r"the rule 'wrong' gives .* it must give f32\[3\]"):
        rewrite(graph, [Rule("wrong", either(op("abs", "x"), op("neg", "x")), replace)])


def test_sharing_tells_constants_and_attributes_apart():
    def build(b, x):
        sums = (b.add(x, number) for number in (0.0, 0.0, -0.0))
        return *sums, *(b.softmax(x, axis=axis) for axis in (0, 1, -1))

    result = rewrite(graph_of(build, x=(2, 2)), [], share=True)
    assert [op.sources for op in result.ops] == [
        ("add", "add.1"),
        ("add.2",),
        ("softmax",),
        ("softmax.1", "softmax.2"),
    ]


def _calls_to_lower(count):
    """Function calls stand in for time. The views collapse into one op, and the rest fuses in long chains."""
    b = Builder()
    x = b.input("x", (2, 3))
    for index in range(count):
        x = b.reshape(x, shape=(6, 1) if index % 2 else (3, 2))
    for _ in range(count):
        x = b.add(x, b.mul(b.neg(x), b.constant(np.float32(0.5))))
    graph, calls = b.build({"y": x}), [0]

    def tally(frame, event, arg):
        calls[0] += 1

    sys.setprofile(tally)
    try:
        program = compiled(graph)
    finally:
        sys.setprofile(None)
    assert len(program.graph.ops[0].sources) == count
    return calls[0]


def test_work_grows_linearly():
    assert _calls_to_lower(800) < 8.2 * _calls_to_lower(100)
