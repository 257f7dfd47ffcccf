"""MiniLM as published, and as ONNX Runtime's tools rewrite it."""

import numpy as np
import onnx
import onnxruntime
import pytest

import npusim
from npusim.ir import Builder
from tests.frontends.onnx.models import assert_close, compiled, leaves, onnx_runtime, run

pytestmark = pytest.mark.models


def published(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def sentences(length, batch=1):
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < length - 3 * np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def pooled_cosine(model, feeds):
    ours, theirs = (
        outputs[0].astype(float).mean(axis=(0, 1))
        for outputs in (run(model, feeds), onnx_runtime(model, feeds, True))
    )
    return ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)


@pytest.mark.parametrize(("length", "batch"), [(1, 1), (17, 2), (128, 1), (512, 1)])
def test_float(length, batch):
    feeds = sentences(length, batch)
    assert_close(run(published("model"), feeds), onnx_runtime(published("model"), feeds), 1e-4)


@pytest.mark.parametrize("length", [17, 128])
def test_quantised(length):
    assert pooled_cosine(published("model_quantized"), sentences(length)) >= 0.996


def test_each_integer_product_is_exact_on_the_same_inputs():
    model, feeds = onnx.load(published("model_quantized")), sentences(32)
    graph = npusim.load(model, {"input_ids": (1, 32)})
    products = [op for op in graph.ops if op.kind == "matmul_integer"]
    names = list({x.name: x for op in products for x in (*op.operands, op.result) if not x.recipe})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    theirs = dict(zip(names, onnx_runtime(model, feeds, True)[1:], strict=True))
    assert len(products) == 36
    for op in products:
        b = Builder()
        operands = [x if x.recipe else b.input(x.name, x.shape, x.dtype) for x in op.operands]
        program = npusim.compile(b.build({"y": b.matmul_integer(*operands)}))
        ours = program.run({name: theirs[name] for name in b.inputs}).outputs["y"]
        np.testing.assert_array_equal(ours, theirs[op.result.name])


def by_session(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)


def by_transformers_optimiser(source, path, half=False):
    from onnxruntime.transformers.optimizer import optimize_model

    optimised = optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0)
    if half:
        optimised.convert_float_to_float16(use_symbolic_shape_infer=True)
    optimised.save_model_to_file(str(path))


def to_half(source, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def to_int4(source, path, form="QOperator"):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    kinds = ("MatMul", "Gather") if form == "QOperator" else ("MatMul",)
    quantiser = MatMulNBitsQuantizer(
        model, block_size=32, quant_format=QuantFormat[form], op_types_to_quantize=kinds
    )
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def optimised_then_int8(source, path):
    from onnxruntime.quantization import quantize_dynamic

    by_transformers_optimiser(source, path)
    quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


@pytest.mark.parametrize("rewrite", [by_session, by_transformers_optimiser])
def test_optimised(tmp_path, rewrite):
    rewrite(published("model"), path := tmp_path / "model.onnx")
    assert any(node.domain == "com.microsoft" for node in onnx.load(path).graph.node)
    feeds = sentences(24, 2)
    assert_close(run(path, feeds), onnx_runtime(path, feeds), 1e-4)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_int4_weights_stay_packed(tmp_path, form):
    to_int4(published("model"), path := tmp_path / "model.onnx", form)
    feeds = sentences(24)
    products = [op for op in leaves(compiled(path, feeds).graph) if op.kind == "matmul"]
    assert [op.operands[1].type.format.bits for op in products] == [4] * 36
    assert_close(run(path, feeds), onnx_runtime(path, feeds), 1e-4)


@pytest.mark.parametrize(
    ("name", "rewrite", "cosine"),
    [
        ("model", to_half, 0.9999),
        ("model", lambda source, path: by_transformers_optimiser(source, path, half=True), 0.9999),
        ("model", optimised_then_int8, 0.996),
        ("model_quantized", by_session, 0.996),
    ],
    ids=["fp16", "optimised fp16", "optimised int8", "int8 optimised"],
)
def test_lower_precision(tmp_path, name, rewrite, cosine):
    rewrite(published(name), path := tmp_path / "model.onnx")
    assert pooled_cosine(path, sentences(64)) >= cosine
