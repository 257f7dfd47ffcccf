import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

from npusim import NpusimError
from npusim.ir import F16, F32, Builder, Extent, definition
from npusim.ops.samples import sample_inputs
from npusim.testing.strategies import graphs
from tests.passes.helpers import assert_close, compiled, graph_of, labels, run, weights

INTEL = "intel-npu3720"


def embedding(b, ids):
    return b.gelu(b.matmul(b.gather(weights(b, 9, 16), ids), weights(b, 16, 16, dtype=ml_dtypes.bfloat16)))


def test_missing_types_are_replaced_inside_and_kept_outside():
    graph = graph_of(embedding, ids=((3,), "i64"))
    program = compiled(graph, INTEL, disable=["fuse"])
    assert labels(program) == ["cast", "gather", "matmul", "gelu", "cast"]
    assert {x.dtype for op in program.graph.ops[1:-1] for x in op.operands} == {"f16", "i32"}
    assert program.estimate().changes == [
        "the target lacks f32, so it becomes f16 ('gather' and 2 more)",
        "the target lacks i64, so it becomes i32 ('gather')",
        "bf16 weights follow their input to f16 ('matmul')",
    ]
    assert_close(graph, program.graph, 1e-3)
    assert compiled(graph).lowered.changes == ()


def test_a_target_without_half_types_does_not_round_to_them():
    graph = graph_of(lambda b, x: b.cast(b.add(b.mul(b.cast(x, to="bf16"), 3), 1), to="f32"), x=(1,))
    assert run(compiled(graph, set={"types.missing": ["bf16"]}), x=[1001]).item() == 3004


def test_a_cache_keeps_its_type_and_is_not_copied():
    b = Builder()
    cache, new = b.input("cache", (1, 1, Extent(8, "context"), 4)), b.input("new", (1, 1, 1, 4))
    updated = b.update(cache, b.neg(new), axis=2)
    graph = b.build({"y": b.attention(new, updated, updated, scale=1.0), "next": updated}, {"cache": "next"})
    ops = {op.kind: op for op in compiled(graph, INTEL).graph.ops}
    assert ops["update"].operands[0] is cache
    assert [x.dtype for x in ops["attention"].operands] == [F16, F32, F32]
    assert ops["attention"].operands[1] is ops["update"].result


@pytest.mark.parametrize("composites", [["*"], []])
def test_a_norms_epsilon_stays_in_the_accumulators_type(composites):
    graph = graph_of(lambda b, x: b.layer_norm(x, epsilon=1e-12), x=(4,))
    assert run(compiled(graph, INTEL, set={"ops.composites": composites}), x=[1] * 4).tolist() == [0] * 4


@pytest.mark.parametrize("composites", [["*"], []])
@pytest.mark.parametrize(("accumulator", "expected"), [("f32", 1), ("f16", 0)])
def test_the_variance_overflows_only_in_an_fp16_accumulator(composites, accumulator, expected):
    graph = graph_of(lambda b, x: b.rms_norm(x, epsilon=0.0), x=((4,), "f16"))
    program = compiled(graph, set={"types.accumulator": accumulator, "ops.composites": composites})
    assert run(program, x=[1000] * 4).tolist() == [expected] * 4
    assert any("sums floats in f16" in change for change in program.lowered.changes) == (accumulator == "f16")


COMPOSITES = {
    "softmax": lambda b, x: b.softmax(x, axis=-1),
    "log_softmax": lambda b, x: b.log_softmax(x),
    "layer_norm": lambda b, x: b.layer_norm(x),
    "rms_norm": lambda b, x: b.rms_norm(x),
    "mean": lambda b, x: b.mean(x, axes=[-1]),
    "gelu": lambda b, x: b.gelu(x),
    "swiglu": lambda b, x: b.swiglu(x, x),
}


@pytest.mark.parametrize("build", COMPOSITES.values(), ids=COMPOSITES)
@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_a_decomposed_half_type_widens_once_and_narrows_once(build, shape):
    graph = graph_of(build, x=(shape, "f16"))
    program, inputs = compiled(graph, passes=["decompose"]), sample_inputs(graph)
    assert not any(definition(op.kind).composite for op in program.graph.ops)
    halves = [op for op in program.graph.ops if F16 in (op.operands[0].dtype, op.result.dtype)]
    assert [(op.kind, op.result.dtype) for op in halves] == [("cast", F32), ("cast", F16)]
    np.testing.assert_array_equal(run(program, **inputs), run(compiled(graph, passes=[]), **inputs))


NO_ERF = {"ops.missing": ["erf"], "ops.composites": ["softmax"]}


def test_a_missing_composite_decomposes_and_a_missing_primitive_goes_to_the_host():
    graph = graph_of(lambda b, x: b.softmax(b.gelu(x)), x=(4, 8))
    program = compiled(graph, set=NO_ERF)
    assert [op.label for op in program.graph.ops if op.host] == ["erf"]
    assert labels(program)[-1] == "softmax"
    report = program.estimate()
    assert (report.complete, report.host_ops) == (False, ["gelu.erf"])
    assert report.changes == [
        "the target lacks gelu, so it is decomposed ('gelu')",
        "the target lacks erf (ops.primitives), so the host runs it ('gelu.erf')",
    ]
    assert_close(graph, program.graph)


def test_no_host_names_every_reason():
    graph = graph_of(lambda b, x, n: (b.gelu(x), b.neg(n)), x=(4,), n=((4,), "i16"))
    with pytest.raises(
        NpusimError, match=r"'gelu.erf': it lacks erf.*\n.*'neg': it lacks i16.*\nDrop --no-host"
    ):
        compiled(graph, set=NO_ERF | {"types.missing": ["i16"]}, no_host=True)


def test_a_scheme_that_the_target_lacks_is_refused_with_the_alternatives():
    graph = graph_of(lambda b, x: b.matmul(x, weights(b, 256, 8)), x=(1, 256))
    message = r"matmul 'matmul' has int4:g128:asym weights.*rule weights.formats.*int4 per channel or in groups of 128"
    with pytest.raises(NpusimError, match=message):
        compiled(graph, INTEL, weights="int4:g128:asym")
    with pytest.raises(NpusimError, match=message):
        compiled(compiled(graph, weights="int4:g128:asym").graph, INTEL, passes=[])


def test_a_graph_taken_as_written_is_unchanged_and_its_report_says_what_is_not_legal():
    graph = graph_of(lambda b, x: b.exp(b.mul(x, 1)), x=(4,))
    program = compiled(graph, INTEL, passes=[])
    assert program.graph is graph
    (change,) = program.lowered.changes
    assert "timed as written" in change
    assert "lacks f32" in change


@pytest.mark.parametrize(("pinned", "expected"), [(0, 48), (16, 16)])
def test_the_key_block_comes_from_the_target_unless_it_is_pinned(pinned, expected):
    graph = graph_of(lambda b, x: b.attention(x, x, x, scale=1.0, key_block=pinned), x=(1, 1, 4, 4))
    assert compiled(graph, set={"policy.key_block": 48}).graph.ops[0].attrs["key_block"] == expected


@pytest.mark.parametrize("transposed", [False, True])
def test_a_split_sum_rounds_in_the_order_that_the_policy_states(transposed):
    graph = graph_of(
        lambda b, x, w: b.matmul(x, w, transpose_b=transposed), x=(1, 5), w=(1, 5) if transposed else (5, 1)
    )
    inputs = {"x": [[2**24, 0, 1, 1, 4]], "w": np.ones(graph.inputs["w"].shape)}
    assert run(compiled(graph), **inputs).item() == 2**24 + 4  # each 1 is lost by itself
    assert run(compiled(graph, set={"policy.split_k": 2}), **inputs).item() == 2**24 + 6


def test_a_models_fused_op_stays_unless_something_in_it_must_change():
    fused = compiled(graph_of(lambda b, x: b.relu(b.matmul(x, weights(b, 8, 8))), x=(2, 8))).graph
    assert compiled(fused).graph is fused
    assert labels(compiled(fused, INTEL)) == ["cast", "matmul+relu", "cast"]
    assert compiled(fused, weights="int8").graph.constants[0].type.quantised


@pytest.mark.parametrize(("key", "name"), [("ops.missing", "erff"), ("ops.fusions", "add_nrom")])
def test_a_misspelled_entry_of_the_target_is_refused(key, name):
    with pytest.raises(NpusimError, match=f"'{name}'; did you mean"):
        compiled(graph_of(lambda b, x: b.neg(x), x=(1,)), set={key: [name]})


@settings(max_examples=25)
@given(graphs(max_ops=3, max_size=12))
def test_any_graph_becomes_legal_on_a_poor_target(graph):
    poor = {
        "ops.composites": [],
        "ops.missing": ["exp", "transpose"],
        "types.missing": ["i16"],
        "policy.split_k": 4,
    }
    for op in compiled(graph, set=poor, amp="bf16", disable=["fuse"]).graph.ops:
        assert op.host or op.kind == "fused" or not definition(op.kind).composite
        assert op.host or op.kind not in poor["ops.missing"]
