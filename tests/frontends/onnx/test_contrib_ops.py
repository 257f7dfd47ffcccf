"""ONNX Runtime's own ops, beside ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.frontends.onnx.models import (
    assert_close,
    assert_like_runtime,
    codes,
    compiled,
    leaves,
    normal,
    onnx_runtime,
    parsed,
    run,
    single,
)

NBITS, GQA = "com.microsoft.MatMulNBits", "com.microsoft.GroupQueryAttention"


def packed_weights(rows, length, bits, block, zeros):
    groups = -(-length // block)
    points = {
        None: None,
        "packed": codes(np.uint8, rows, -(-groups * bits // 8), seed=1),
        "float": normal(rows, groups, seed=1) + 8,
    }
    return [codes(np.uint8, rows, groups, block * bits // 8), normal(rows, groups) / 20, points[zeros]]


@given(
    st.integers(1, 150),
    st.integers(1, 20),
    st.sampled_from([16, 32, 128]),
    st.sampled_from([(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]),
    st.sampled_from([(), (1,), (2, 3)]),
)
def test_matmul_nbits(length, rows, block, kind, batch):
    operands = [
        normal(*batch, length),
        *packed_weights(rows, length, kind[0], block, kind[1]),
        None,
        normal(rows),
    ]
    assert_like_runtime(NBITS, operands, K=length, N=rows, bits=kind[0], block_size=block)


def test_matmul_nbits_with_shuffled_groups():
    groups = np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32)
    # With packed zero points, ONNX Runtime departs here from the formula in its own schema.
    operands = [normal(3, 96), *packed_weights(5, 96, 4, 32, "float"), groups]
    assert_like_runtime(NBITS, operands, K=96, N=5, bits=4, block_size=32)


def test_matmul_nbits_with_a_long_block():
    weights = [
        np.full((4, 4, 256), 0x22, np.uint8),
        np.full((4, 4), 0.5, np.float32),
        np.full((4, 2), 0x33, np.uint8),
    ]
    model, feeds = single(NBITS, [np.ones((1, 2048), np.float32), *weights], K=2048, N=4, block_size=512)
    assert run(model, feeds)[0].tolist() == [[-1024] * 4]


@pytest.mark.parametrize("zeros", [None, "packed"])
def test_accuracy_level_4_quantises_the_activations(zeros):
    operands = [normal(5, 256), *packed_weights(32, 256, 4, 32, zeros)]
    model, feeds = single(NBITS, operands, K=256, N=32, block_size=32, accuracy_level=4)
    (product,) = (op for op in leaves(compiled(model, feeds).graph) if op.kind == "matmul")
    assert product.name == "node"
    assert [x.type.format.bits for x in product.operands] == [8, 4]
    assert_close(run(model, feeds), onnx_runtime(model, feeds), 1e-4)


def test_a_table_that_is_also_the_head_is_stored_once():
    text = """g (int64[1] at) => (y) <int64[2] flat = {40, 32}> {
        table = Reshape(w, flat)
        row = com.microsoft.GatherBlockQuantized<block_size = 32>(table, at, scales)
        y = com.microsoft.MatMulNBits<K = 64, N = 40, block_size = 32>(row, w, scales)
    }"""
    w, scales, _ = packed_weights(40, 64, 4, 32, None)
    report = compiled(parsed(text, w=w, scales=scales), {}).estimate()
    assert report.weight_bytes == w.nbytes + scales.nbytes


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
def test_gather_block_quantized(dtype, bits, with_zeros):
    packing = 8 // bits if dtype is np.uint8 else 1
    table, zeros = (codes(np.uint8, 7, width // packing).astype(dtype) for width in (64, 4))
    operands = [table, np.int64([[6, -2, 0]]), normal(7, 4), zeros if with_zeros else None]
    assert_like_runtime("com.microsoft.GatherBlockQuantized", operands, fed=0, bits=bits, block_size=16)


@given(
    st.sampled_from([(5, [4, 4]), (1, [6, 6]), (1, [6, 3]), (3, [6]), (1, [0])]),
    st.sampled_from([-1, 2]),
    st.sampled_from([None, 0, 1]),
    st.sampled_from([0.0, 2.0]),
    st.booleans(),
    st.sampled_from([5, 6]),
)
def test_group_query_attention(step, window, interleaved, softcap, packed, fed):
    tokens, last = step
    batch, total = len(last), max(last) + 1
    q, k, v = (normal(batch, tokens, heads * 16, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    operands = [np.concatenate([q, k, v], -1), None, None] if packed else [q, k, v]
    operands += [normal(batch, 2, total - tokens, 16, seed=seed) for seed in (3, 4)] + [
        np.int32(last),
        np.int32(total),
    ]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window, "softcap": softcap}
    if interleaved is not None:
        operands += [np.cos(normal(9, 8)), np.sin(normal(9, 8))]
        attributes |= {"do_rotary": 1, "rotary_interleaved": interleaved}
    model, feeds = single(GQA, operands, fed=fed, outputs=3, **attributes)
    got, expected = run(model, feeds), onnx_runtime(model, feeds)
    for cache in (*got[1:], *expected[1:]):  # what lies past a sequence's end is unspecified
        for entry, end in zip(cache, last):
            entry[:, end + 1 :] = 0
    assert_close(got, expected)


@pytest.mark.parametrize("tokens", [1, 4])
def test_group_query_attention_with_positions_and_a_bias(tokens):
    projections = [normal(1, tokens, 32, seed=seed) for seed in range(3)]
    past = [normal(1, 2, 4 - tokens, 16, seed=seed) for seed in (3, 4)]
    tables = [np.cos(normal(9, 8)), np.sin(normal(9, 8)), np.int64([[2, 7, 1, 5][:tokens]])]
    operands = [*projections, *past, np.int32([3]), np.int32(4), *tables, normal(1, 1, tokens, 4)]
    assert_like_runtime(GQA, operands, fed=6, outputs=3, num_heads=2, kv_num_heads=2, do_rotary=1)


@pytest.mark.parametrize(
    ("tokens", "total", "kept"), [(3, 3, 3), (9, 9, 3), (1, 5, 5), (1, 6, 3), (1, 8, 5), (4, 10, 4)]
)
def test_group_query_attention_with_a_windowed_cache(tokens, total, kept):
    projections = [normal(1, tokens, 32, seed=seed) for seed in range(3)]
    past = [normal(1, 2, 5, 16, seed=seed) for seed in (3, 4)]
    operands = [
        *projections,
        *past,
        np.int32([total - 1]),
        np.int32(total),
        np.cos(normal(10, 8)),
        np.sin(normal(10, 8)),
    ]
    attributes = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3}
    model, feeds = single(GQA, operands, fed=6, outputs=3, sliding_window_cache=1, **attributes)
    # ONNX Runtime keeps such a cache only in place.
    session, caches = onnxruntime.InferenceSession(model.SerializeToString()), [x.copy() for x in past]
    binding = session.io_binding()
    binding.bind_output("out0")
    for name, values in (feeds | {"in3": caches[0], "in4": caches[1]}).items():
        binding.bind_cpu_input(name, values)
    for name, cache in zip(("out1", "out2"), caches):
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(cache))
    session.run_with_iobinding(binding)
    y, *present = run(model, feeds)
    assert_close([y], binding.copy_outputs_to_cpu()[:1])
    assert_close([x[:, :, :kept] for x in present], [x[:, :, :kept] for x in caches])


MASKS = {
    "none": None,
    "lengths": np.int32([5, 3]),
    "spans": np.int32([5, 4, 0, 0]),
    "keys": np.int32([[1, 1, 0, 1, 1], [1, 0, 0, 0, 1]]),
    "pairs": np.int32(normal(2, 5, 5) > -0.5) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_packed_attention(mask, unidirectional):
    operands = [normal(2, 5, 8), normal(8, 24) / 3, normal(24), MASKS[mask], None, normal(1, 2, 5, 5)]
    assert_like_runtime("com.microsoft.Attention", operands, num_heads=2, unidirectional=unidirectional)


X, ROW, IMAGE = normal(2, 5, 8), normal(8), normal(1, 4, 6, 6)
U8, SCALE, ZERO = codes(np.uint8, 2, 5, 8), np.float32(0.02), np.uint8(120)
U8_IMAGE, WEIGHTS, STEPS = codes(np.uint8, 1, 4, 6, 6), codes(np.int8, 8, 24), np.abs(normal(24)) / 300
IDS, PAST = np.int32([[3, 1, 4, 1, 5]] * 2), normal(2, 2, 2, 3, 4)
QUANTISED, RESULT = [U8, SCALE, ZERO], [np.float32(0.03), np.uint8(100)]
TABLES = [normal(6, 8, seed=seed) for seed in range(3)]
CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, ROW], {}),
    ("FastGelu", [X, ROW], {}),
    ("QuickGelu", [X], {}),
    ("SkipLayerNormalization", [X, X[::-1], ROW, -ROW, ROW], {"outputs": ["y", "", "", "sum"]}),
    ("SkipSimplifiedLayerNormalization", [X, X[:1], ROW, ROW], {"outputs": ["y", "", "", "sum"]}),
    ("EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, ROW, -ROW, MASKS["keys"]], {"outputs": 3}),
    ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [normal(5, 2, 8), normal(2, 5, 3)], {"transBatchA": 1, "transA": 1}),
    (
        "FusedGemm",
        [X[0], X[1], X[0, :, 0]],
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3},
    ),
    ("FusedConv", [IMAGE, normal(4, 4, 1, 1), ROW[:4], IMAGE], {"activation": "Relu"}),
    ("FusedConv", [IMAGE, normal(4, 4, 3, 3)], {"activation": "Clip", "activation_params": [0.0, 6.0]}),
    (
        "Attention",
        [X, normal(8, 20) / 3, normal(20)],
        {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "scale": 0.3},
    ),
    (
        "Attention",
        [X, normal(8, 24) / 3, normal(24), None, PAST],
        {"num_heads": 2, "unidirectional": 1, "outputs": 2},
    ),
    ("MultiHeadAttention", [X, X[::-1], -X, normal(24), MASKS["keys"]], {"num_heads": 2}),
    ("MultiHeadAttention", [X, *PAST, normal(24)], {"num_heads": 2}),
    (
        "MultiHeadAttention",
        [X, X, X, None, None, None, *PAST],
        {"num_heads": 2, "unidirectional": 1, "outputs": 3},
    ),
    ("MultiHeadAttention", [X[:, :1], X, X], {"num_heads": 2, "unidirectional": 1}),
    ("RotaryEmbedding", [X, np.int64([1]), normal(9, 2), -normal(9, 2)], {}),
    (
        "RotaryEmbedding",
        [X, np.int64(IDS), normal(9, 1), -normal(9, 1)],
        {"num_heads": 2, "rotary_embedding_dim": 2},
    ),
    ("DynamicQuantizeMatMul", [X, WEIGHTS // 2, STEPS, None, normal(24)], {}),
    ("MatMulIntegerToFloat", [U8, WEIGHTS // 2, SCALE, STEPS, ZERO, None, normal(24)], {}),
    ("QAttention", [U8, WEIGHTS // 2, normal(24), SCALE, STEPS, MASKS["lengths"], ZERO], {"num_heads": 2}),
    (
        "QGemm",
        [U8[0], SCALE, ZERO, WEIGHTS.T // 2, STEPS, np.zeros(24, np.int8)],
        {"transB": 1, "alpha": 2.0},
    ),
    (
        "QGemm",
        [U8[0], SCALE, ZERO, WEIGHTS // 2, STEPS[0], np.int8(0), np.arange(24, dtype=np.int32), *RESULT],
        {},
    ),
    ("QLinearAdd", [*QUANTISED, U8[0, 0], SCALE, ZERO, *RESULT], {}),
    ("QLinearMul", [*QUANTISED, U8[::-1], SCALE, ZERO, *RESULT], {}),
    ("QLinearSigmoid", [*QUANTISED, *RESULT], {}),
    ("QLinearLeakyRelu", [*QUANTISED, *RESULT], {"alpha": 0.2}),
    ("QLinearSoftmax", [*QUANTISED, np.float32(1 / 256), np.uint8(0)], {"axis": 1}),
    ("QLinearWhere", [X > 0, *QUANTISED, U8[::-1], *RESULT, *RESULT], {}),
    ("QLinearConcat", [*RESULT, *QUANTISED, U8, *RESULT], {"axis": 1, "fed": 3}),
    ("QLinearGlobalAveragePool", [U8_IMAGE, SCALE, ZERO, *RESULT], {"channels_last": 1}),
    ("QLinearAveragePool", [U8_IMAGE, SCALE, ZERO, *RESULT], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("NhwcMaxPool", [U8_IMAGE], {"kernel_shape": [2, 2]}),
    (
        "QLinearConv",
        [U8_IMAGE, SCALE, ZERO, codes(np.int8, 3, 6, 2, 2) // 2, STEPS[:3], np.zeros(3, np.int8), *RESULT],
        {"channels_last": 1, "pads": [1] * 4},
    ),
]


@pytest.mark.parametrize(("op", "operands", "node"), CASES, ids=[case[0] for case in CASES])
def test_op(op, operands, node):
    model, feeds = single(f"com.microsoft.{op}", operands, **node)
    if op == "QLinearSoftmax":
        model.graph.node[0].attribute.add(name="opset", type=2, i=13)
    # ONNX Runtime scales codes in another order, so a value close to a tie may round the other way.
    assert_close(run(model, feeds), onnx_runtime(model, feeds), steps=int(op.startswith("Q")))


def test_simplified_layer_norm():
    assert_like_runtime("SimplifiedLayerNormalization", [X, ROW], epsilon=0.1)
