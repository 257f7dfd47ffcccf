"""Makes small ONNX models, and runs them on npusim and on ONNX Runtime."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

import npusim
from npusim.ir import Graph, Op

onnxruntime.set_default_logger_severity(4)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def parsed(text, opset=21, **initialisers):
    """A model from the graph and functions in ONNX's text form."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    for name, values in initialisers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def single(op, operands, fed=1, outputs=1, opset=21, **attributes):
    """A model of one node, and its inputs. The first `fed` operands are inputs, and the rest initialisers."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"in{index}" for index, x in enumerate(operands)]
    arrays = {name: np.asarray(x) for name, x in zip(names, operands) if name}
    feeds = {name: x for name, x in arrays.items() if name in names[:fed]}
    results = [f"out{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "node", domain=domain, **attributes)],
        "graph",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def onnx_runtime(model, feeds, optimise=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without VNNI its u8 x i8 products saturate in 16 bits unless it is told to take care.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def quantised(model, folder, activations, weights="QInt8", **options):
    """The file that ONNX Runtime's static quantiser makes of a model with one input, `x`."""
    shape = [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim]

    class Samples(quantization.CalibrationDataReader):
        batches = ({"x": normal(*shape, seed=seed)} for seed in range(4))

        def get_next(self):
            return next(self.batches, None)

    source, path = folder / "float.onnx", folder / "quantised.onnx"
    del model.opset_import[1:]
    onnx.save(model, source)
    types = quantization.QuantType
    options |= {"activation_type": types[activations], "weight_type": types[weights], "per_channel": True}
    quantization.quantize_static(source, path, Samples(), **options)
    return path


def compiled(model, feeds, **options):
    return npusim.compile(npusim.load(model, {name: x.shape for name, x in feeds.items()}), **options)


def run(model, feeds, **options):
    return list(compiled(model, feeds, **options).run(feeds).outputs.values())


def assert_close(got, expected, tolerance=1e-5, steps=0):
    """Floats agree within `tolerance` of the largest value, and integers within `steps`."""
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        exact = theirs.astype(np.float64)
        allowed = (
            steps
            if theirs.dtype.kind in "iub"
            else tolerance * np.abs(exact[np.isfinite(exact)]).max(initial=0)
        )
        np.testing.assert_allclose(ours.astype(np.float64), exact, rtol=0, atol=allowed)


def assert_like_runtime(op, operands, *, tolerance=1e-5, steps=0, **node):
    model, feeds = single(op, operands, **node)
    assert_close(run(model, feeds), onnx_runtime(model, feeds), tolerance, steps)


def leaves(graph: Graph) -> Iterator[Op]:
    """The ops of a graph, with those of fused bodies in place of the fused ops."""
    for op in graph.ops:
        yield from leaves(op.attrs["body"]) if op.kind == "fused" else [op]
