import ml_dtypes
import numpy as np
import pytest

from npusim import NpusimError
from npusim.ir import BF16, Extent
from npusim.ops import evaluate
from npusim.ops.samples import sample_inputs
from npusim.quant import parse_scheme, quantise
from tests.passes.helpers import assert_close, compiled, graph_of, labels, run, weights

LAYERS = ("layers.1.up_proj", "layers.10.up_proj", "lm_head")


def three_layers(b, x):
    results = []
    for name in LAYERS:
        with b.at(name):
            results.append(b.matmul(x, weights(b, 64, 16, name=f"{name}.weight")))
    return tuple(results)


def formats(**options):
    program = compiled(graph_of(three_layers, x=(2, 64)), **options)
    return [str(op.operands[1].type.element) for op in program.graph.ops if op.kind == "matmul"]


@pytest.mark.parametrize(
    ("schemes", "expected"),
    [
        ("int4:g32", ["int4:g32"] * 3),
        ({"lm_head": "int8", "*": "int4"}, ["int4", "int4", "int8"]),
        ({"layers.1": "int8"}, ["int8", "f32", "f32"]),
        ({"*_PROJ": "int4:asym", "layers.10.*.weight": "none"}, ["int4:asym", "f32", "f32"]),
    ],
)
def test_schemes_by_pattern(schemes, expected):
    assert formats(weights=schemes) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"weights": {"lm_haed": "int8"}},
            "'lm_haed' matches no layer with weights; the names are like lm_head",
        ),
        ({"weights": "int7"}, "not a weight format"),
        ({"activations": "nf4"}, "write int8, .* int8:static or int16:static"),
        ({"weights": "int4", "passes": []}, "--weights takes effect in the pass 'quantise'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(NpusimError, match=message):
        formats(**options)


def test_an_option_that_finds_nothing_to_do_says_so():
    program = compiled(graph_of(three_layers, x=(2, 64)), activations="int8")
    assert program.lowered.changes == ("nothing is quantised: int8 activations need --weights",)


def test_groups_run_along_k():
    graph = graph_of(lambda b, x: b.matmul(x, weights(b, 64, 64)), x=(2, 64))
    w, inputs = graph.constants[0].recipe.array(), sample_inputs(graph)
    expected = inputs["x"] @ quantise(w.T, parse_scheme("int4:g16").format).dequantise().T
    np.testing.assert_allclose(evaluate(compiled(graph, weights="int4:g16").graph, inputs)["y"], expected)


def test_layers_share_the_quantiser_of_their_input_also_if_their_weights_come_quantised():
    quantised = compiled(
        graph_of(three_layers, x=(2, 64)), weights={"*": "int4:g32", "lm_head": "int8"}
    ).graph
    program = compiled(quantised, activations="int8")
    assert labels(program) == ["quantize", "matmul", "matmul", "quantize", "matmul"]
    assert labels(compiled(program.graph, weights="int4:g16")) == ["quantize", *["matmul"] * 3]
    assert compiled(quantised, weights={"layers": "int4:g32"}).graph.constants == quantised.constants


@pytest.mark.parametrize(("activations", "expected"), [(None, 31), ("int8", 0)])
def test_int8_activations_lose_the_values_beside_an_outlier(activations, expected):
    graph = graph_of(lambda b, x: b.matmul(x, b.constant(np.float32([[0]] + [[1]] * 31))), x=(1, 32))
    program = compiled(graph, weights="int4:g32", activations=activations)
    assert run(program, x=[[1000] + [1] * 31]).item() == expected
    assert any("activations are quantised" in change for change in program.lowered.changes) == bool(
        activations
    )


@pytest.mark.parametrize("tied", [True, False])
def test_only_a_tied_embedding_is_quantised(tied):
    def build(b, ids):
        table = weights(b, 40, 64, dtype=ml_dtypes.bfloat16)
        head = table if tied else weights(b, 40, 64, name="head", dtype=ml_dtypes.bfloat16)
        rows = b.cast(b.gather(table, ids), to="f32")
        return b.matmul(rows, b.transpose(b.cast(head, to="f32"), perm=(1, 0)))

    program = compiled(graph_of(build, ids=((3,), "i32")), weights="int4:g32")
    table, head = program.graph.ops[0].operands[0], program.graph.ops[-1].operands[1]
    assert table is head if tied else table.dtype is BF16
    assert labels(program) == (["gather", "matmul"] if tied else ["gather", "cast", "matmul"])


@pytest.mark.parametrize("options", [{"target": "intel-npu3720"}, {"amp": "fp16"}])
def test_a_tied_embedding_follows_a_narrowed_head(options):
    def build(b, ids):
        table = weights(b, 40, 64, dtype=ml_dtypes.bfloat16)
        return b.matmul(b.cast(b.gather(table, ids), to="f32"), table, transpose_b=True)

    graph = graph_of(build, ids=((3,), "i32"))
    program = compiled(graph, **options)
    assert program.estimate().weight_bytes == 40 * 64 * 2
    assert_close(graph, program.graph, 1e-3)


PER_CHANNEL = {"weights.formats": [{"bits": 4, "groups": [0]}, {"bits": 8, "groups": [0]}]}


@pytest.mark.parametrize("scheme", ["int4:g32", "int4:g32:asym:ipex", "int8:g24:asym", "int4:g128"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_split_linear_has_the_values_of_the_groupwise_one(scheme, activations):
    graph = graph_of(
        lambda b, x: b.matmul(x, weights(b, 96 + 8 * ("asym" in scheme), 20)),
        x=(2, Extent(5, "t"), 96 + 8 * ("asym" in scheme)),
    )
    groupwise = compiled(graph, weights=scheme, activations=activations)
    split = compiled(graph, weights=scheme, activations=activations, set=PER_CHANNEL)
    assert {op.operands[1].type.format.group for op in split.graph.ops if op.kind == "matmul"} == {None}
    assert_close(groupwise.graph, split.graph, 1e-12, extents={"t": 3})


def test_imported_codes_split_unchanged_and_the_target_pays_for_the_partial_sums():
    packed = quantise(
        np.random.default_rng(0).standard_normal((64, 256), "f4"), parse_scheme("int4:g32:asym").format
    )
    graph = graph_of(lambda b, x: b.matmul(x, b.constant(packed), transpose_b=True), x=(16, 256))
    split, inputs = compiled(graph, set=PER_CHANNEL), sample_inputs(graph)
    assert labels(split) == ["matmul", "reduce"]
    np.testing.assert_allclose(run(split, **inputs), inputs["x"] @ packed.dequantise().T, atol=1e-4)
    assert split.estimate().cycles > compiled(graph).estimate().cycles
