"""ONNX's own node tests, through the backend."""

import warnings
from collections import defaultdict
from copy import deepcopy

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, defs, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from npusim import NpusimError, onnx_backend
from npusim.frontends.onnx.registry import CONVERTERS
from npusim.frontends.onnx.tensors import DTYPES
from tests.frontends.onnx.models import assert_close


@pytest.fixture(scope="module")
def cases():
    """All but those that expect NumPy's random numbers. The two with noise expect a float64 transform instead."""
    with warnings.catch_warnings(action="ignore"):
        found = [case for case in collect_testcases() if "bernoulli" not in case.name]
    for case in found:
        if case.name in NOISY:
            (((x, *_), (expected,)),) = case.data_sets
            exact = np.fft.ifft(x.astype(float) @ [1, 1j], axis=1)
            expected[...] = np.stack([exact.real, exact.imag], -1)
    return found


def in_scope(case):
    """Whether a case has only supported ops and dtypes, and is not about training."""
    graph = case.model.graph
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    types += [a.i for node in graph.node for a in node.attribute if a.name == "to"]
    types += [a.t.data_type for node in graph.node for a in node.attribute if a.HasField("t")]
    known = all((node.domain, node.op_type) in CONVERTERS for node in graph.node)
    return known and set(types) <= set(DTYPES) and "training" not in case.name


def as_array(given):
    return numpy_helper.to_array(given) if isinstance(given, TensorProto) else np.asarray(given)


def agrees(got, expected, case):
    expected = as_array(expected)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "iub":
        return np.array_equal(got, expected)
    rtol = max(case.rtol, 2**-6) if expected.dtype == ml_dtypes.bfloat16 else case.rtol  # as ONNX's runner
    return np.allclose(got.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True)


def outcome(case, **options):
    try:
        prepared = onnx_backend.prepare(case.model, threads=1, **options)
        runs = [zip(prepared.run(inputs), outputs, strict=True) for inputs, outputs in case.data_sets]
    except NpusimError:
        return "refused"
    return "passed" if all(agrees(got, expected, case) for run in runs for got, expected in run) else "wrong"


# NumPy's float32 FFT leaves 1.9e-7 where these have an exact 0, which is past their own tolerance.
NOISY = {"test_dft_inverse", "test_dft_inverse_opset19"}


def test_every_case_passes_or_is_refused(cases):
    outcomes = {case.name: outcome(case) for case in cases}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    assert list(outcomes.values()).count("passed") >= 1700
    assert [case.name for case in filter(in_scope, cases) if outcomes[case.name] != "passed"] == [
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"  # see docs/onnx.md
    ]


def single_nodes(cases):
    """The cases of each op that consist of just that op."""
    by_op = defaultdict(list)
    for case in filter(in_scope, cases):
        if len(case.model.graph.node) == 1 and "expanded" not in case.name:
            by_op[case.model.graph.node[0].op_type].append(case)
    assert len(by_op) > 100
    return by_op


def test_every_op_runs_strictly(cases):
    """Strict mode runs the timed tile program, so this also gives each op a cost."""
    chosen = [same[0] for same in single_nodes(cases).values()]
    assert [case.name for case in chosen if outcome(case, strict=True) != "passed"] == []


def retyped(case):
    """The case's model and inputs, for each dtype that the schema allows its first input."""
    (node,), opset = case.model.graph.node, case.model.opset_import[0].version
    formals = defs.get_schema(node.op_type, opset).inputs
    names = {
        name
        for at, name in enumerate(node.input)
        if formals[min(at, len(formals) - 1)].type_str == formals[0].type_str
    }
    for code, dtype in DTYPES.items():
        if not names or f"tensor({TensorProto.DataType.Name(code).lower()})" not in formals[0].types:
            continue
        model, inputs = deepcopy(case.model), {}
        for info, given in zip(model.graph.input, map(as_array, case.data_sets[0][0])):
            inputs[info.name] = given
            if info.name in names:
                info.type.tensor_type.elem_type = code
                small = (
                    given.astype(float)
                    if dtype.is_float
                    else np.abs(given.astype(float) * 2) % 4 + (dtype != "bool")
                )
                inputs[info.name] = np.asarray(small).astype(dtype.numpy)
        for info in model.graph.output:
            info.ClearField("type")
        yield dtype, model, inputs


# ONNX's reference raises an error on these, so they only have to run.
NO_REFERENCE = {("MaxPool", "i8"), ("Resize", "bool"), *(("Scatter", dtype) for dtype in DTYPES.values())}
# On these it rounds each partial sum to the dtype, and so loses most of the result.
NO_REFERENCE |= {("ReduceLogSumExp", "bf16"), *(("GridSample", t) for t in DTYPES.values() if t.is_integer)}
TOLERANCES = {"f32": 1e-5, "f16": 2**-7, "bf16": 2**-4}  # the reference rounds every step to the dtype


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_op_takes_the_dtypes_of_its_schema(cases):
    for op, same in single_nodes(cases).items():
        for dtype, model, inputs in retyped(
            min(same, key=lambda case: len(case.model.graph.node[0].attribute))
        ):
            got = onnx_backend.run_model(model, inputs, threads=1)
            if (op, dtype) not in NO_REFERENCE:
                expected = ReferenceEvaluator(model).run(None, inputs)
                # It widens some integer sums, against the schema.
                expected = [theirs.astype(ours.dtype) for ours, theirs in zip(got, expected)]
                assert_close(got, expected, TOLERANCES.get(dtype, 1e-5))
