"""Names, shapes, branches, functions and refusals."""

import numpy as np
import pytest
from onnx import helper

import npusim
from npusim import NpusimError
from npusim.limits import MAX_NESTING
from tests.frontends.onnx.models import assert_close, normal, onnx_runtime, parsed, run

TWO_INPUTS = parsed("g (float[batch, length] x, float[batch, length] z) => (y) { y = Add(x, z) }")


def refusal(model, *arguments, **options):
    with pytest.raises(NpusimError) as caught:
        npusim.load(model, *arguments, **options)
    return str(caught.value)


def test_shape_arithmetic_folds_and_names_stay():
    graph = npusim.load(
        parsed(
            """g (float[2, 6] x) => (y) <int64[1] three = {3}, int64[2] tail = {3, -1}> {
                rows = Shape<end = 1>(x)
                shape = Concat<axis = 0>(rows, tail)
                [split] blocks = Reshape(x, shape)
                y = Relu(blocks)
            }"""
        )
    )
    described = [(op.kind, op.sources, op.result.name, op.result.shape) for op in graph.ops]
    assert described == [("reshape", ("split",), "blocks", (2, 3, 2)), ("relu", ("y",), "y", (2, 3, 2))]


def test_an_inexact_op_on_constants_may_decide_a_shape_but_does_not_fold():
    text = """g (float[16] x) => (y, side) <float[2] area = {16, 16}, float half = {0.5}> {
        side = Pow(area, half)
        shape = Cast<to = 7>(side)
        y = Reshape(x, shape)
    }"""
    graph = npusim.load(parsed(text))
    assert graph.outputs["y"].shape == (4, 4)
    assert graph.outputs["side"].producer.kind == "pow"


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [({"x": (2, 5)}, (2, 5)), ({"batch": 3, "length": 4}, (3, 4)), ({"length": 4}, (1, 4))],
)
def test_binding_shapes(shapes, expected):
    assert npusim.load(TWO_INPUTS, shapes).inputs["z"].shape == expected


def test_a_dimension_that_is_a_sum():
    model = parsed('g (float[past] x, float["past + 1"] y) => (y) {}')
    assert npusim.load(model, {"past": 4}).inputs["y"].shape == (5,)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lenght": 4}, "did you mean 'length'"),
        ({"x": (2,)}, "does not fit input 'x'"),
        ({"x": (2, 5), "length": 4}, "does not fit input 'x'"),
        ({"length": (2, 5)}, "one dimension"),
        ({"length": -1}, "whole numbers"),
        ({"length": 1.5}, "whole numbers"),
        ({"batch": 2}, "--shape length=N"),
        ({"x": (2**40, 2**40)}, "past the limit"),
    ],
)
def test_shapes_that_do_not_fit(shapes, message):
    assert message in refusal(TWO_INPUTS, shapes)


def test_one_refusal_lists_everything():
    text = """g (float[batch, length] x, double[2] wide, float[?] loose) => (y) {
        [first] a = Det(x)
        [second] b = Det(a)
        [third] c = NonZero(b)
        [fourth] y = Resize<mode = "area">(c)
    }"""
    message = refusal(parsed(text))
    for part in (
        "--shape batch=N", "--shape length=N", "input 'wide': the element type double", "--shape loose=N",
        "Det nodes 'first', 'second'", "NonZero node 'third'", "Resize node 'fourth': its attribute mode='area'",
    ):  # fmt: skip
        assert part in message


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[a] t = Relu(y) [b] y = Relu(t)", "the nodes 'a', 'b' form a cycle"),
        ("y = Relu(x) y = Neg(x)", "written twice"),
        ("x = Constant<value_float = 1.0>() y = Relu(x)", "also an input"),
        ("y = Relu(nothing)", "gives the tensor 'nothing'"),
        ("t = Relu(x)", "output 'y'"),
        ("y = Add(x, n)", "Add node 'y': add(f32[2], i64[1]): expected operands of one dtype"),
        ("y = Add(x)", "input 1 (y) is missing"),
        ("y = Relu(x, x)", "input 1 is not supported"),
        ("y, more = Relu(x)", "output 1 is not supported"),
        ("y = Relu<slope = 1.0>(x)", "attribute 'slope' is not supported"),
        ("y = Softmax<axis = 1.0>(x)", "'axis' must be an integer"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = DepthToSpace<blocksize = 0>(x)", "(f32[2]) do not fit"),
        ("y = Cast<to = 7>(x)", "declared as f32, but computed as i64"),
        ("y = Reshape(x, n)", "depends on the values of 'n'; fix those with --constant"),
        ('p = Constant<value_ints = [0, 1000000000]>() y = Pad<mode = "edge">(x, p)', "past the limit"),
    ],
)
def test_a_faulty_graph(nodes, message):
    assert message in refusal(parsed(f"g (float[2] x, int64[1] n) => (float[2] y) {{ {nodes} }}"))


def test_opsets_outside_the_supported_range():
    assert "opset 99" in refusal(parsed("g (float[2] x) => (y) { y = Relu(x) }", 99))
    assert "from opset 7" in refusal(parsed("g (float[2] x) => (y) { y = Add(x, x) }", 6))


def test_control_characters_in_names_are_escaped():
    model = parsed("g (float[2] x) => (y) { y = Det(x) }")
    model.graph.node[0].name = model.graph.node[0].op_type = "\x1b[2J"
    assert "\x1b" not in refusal(model)


def test_nodes_may_be_listed_in_any_order():
    model = parsed("g (float[2] x) => (y) { y = Sub(a, b) b = Neg(a) a = Abs(x) }")
    assert run(model, {"x": np.float32([-1, 2])})[0].tolist() == [2, 4]


def test_an_initialiser_that_is_listed_as_an_input_is_a_constant():
    graph = npusim.load(parsed("g (float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=normal(2)))
    assert list(graph.inputs) == ["x"]


BRANCHING = parsed(
    """g (float[2] x, bool[1] flag) => (y) {
        y = If(flag) <
            then_branch = yes () => (t) <float two = {2}> { t = Mul(late, two) },
            else_branch = no () => (t) { t = Det(x) }
        >
        late = Neg(x)
    }"""
)


def test_only_the_branch_that_is_taken_is_imported():
    program = npusim.compile(npusim.load(BRANCHING, constants={"flag": True}))
    assert program.run({"x": np.float32([1, 2])}).outputs["y"].tolist() == [-2, -4]
    assert "Det node" in refusal(BRANCHING, constants={"flag": False})
    assert "--constant" in refusal(BRANCHING)
    assert "does not fit bool" in refusal(BRANCHING, constants={"flag": 2})


FUNCTIONS = """g (float[3, 8] x) => (float[3, 8] y) {
    [one] h = local.Layer<slope = 0.5>(x, w, limit)
    [two] y = local.Layer(h, w)
}
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Layer<slope: float = 0.1>(x, w, limit) => (y) {
    [dot] p = MatMul(x, w)
    [act] a = local.Act<slope: float = @slope>(p)
    [clip] y = Clip(a, "", limit)
}
<domain: "local", opset_import: ["" : 21]>
Act<slope>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""


@pytest.mark.parametrize("fuse", [False, True])
def test_local_functions(fuse):
    model, feeds = parsed(FUNCTIONS, w=normal(8, 8), limit=np.float32(1)), {"x": normal(3, 8)}
    graph = npusim.load(model, fuse_functions=fuse)
    assert [op.label for op in graph.ops] == (
        ["matmul+leaky_relu+min", "matmul+leaky_relu"]
        if fuse
        else ["matmul", "leaky_relu", "min", "matmul", "leaky_relu"]
    )
    assert graph.ops[0].sources[:2] == ("one", "one/dot")
    assert_close(list(npusim.compile(graph).run(feeds).outputs.values()), onnx_runtime(model, feeds))


def calling(depth, calls, last="Relu"):
    """A model in which each function calls the next one `calls` times."""
    model = parsed("g (float[2] x) => (y) { y = local.F0(x) }")
    for level in range(depth):
        op, domain = (f"F{level + 1}", "local") if level + 1 < depth else (last, "local" * (last != "Relu"))
        nodes = [helper.make_node(op, [f"t{at}"], [f"t{at + 1}"], domain=domain) for at in range(calls)]
        model.functions.append(
            helper.make_function("local", f"F{level}", ["t0"], [f"t{calls}"], nodes, model.opset_import)
        )
    return model


def test_functions_are_bounded_before_they_are_expanded():
    assert len(npusim.load(calling(MAX_NESTING, 1)).ops) == 1
    assert "nest deeper" in refusal(calling(MAX_NESTING + 1, 1))
    assert "calls itself" in refusal(calling(2, 1, last="F0"))
    assert "1,000,000 nodes" in refusal(calling(30, 2))
