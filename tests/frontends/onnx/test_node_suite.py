"""ONNX's own node tests, through the backend."""

import warnings
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from npusim import NpusimError, onnx_backend
from npusim.frontends.onnx.registry import CONVERTERS
from npusim.frontends.onnx.tensors import DTYPES


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    # Spelled out, this log-softmax cannot reach the expected value: ONNX's own reference fails it.
    return [case for case in found if not ("small_log_probability" in case.name and "expanded" in case.name)]


def in_scope(case):
    """Whether a case has only supported ops and dtypes, and is not about training."""
    graph = case.model.graph
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    types += [a.i for node in graph.node for a in node.attribute if a.name == "to"]
    types += [a.t.data_type for node in graph.node for a in node.attribute if a.HasField("t")]
    known = all((node.domain, node.op_type) in CONVERTERS for node in graph.node)
    return known and set(types) <= set(DTYPES) and "training" not in case.name


def agrees(got, expected, case):
    expected = numpy_helper.to_array(expected) if isinstance(expected, TensorProto) else np.asarray(expected)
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


def test_every_case_passes_or_is_refused(cases):
    outcomes = {case.name: outcome(case) for case in cases}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    scoped = [case.name for case in cases if in_scope(case)]
    assert len(scoped) >= 1258
    assert [name for name in scoped if outcomes[name] != "passed"] == [
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"  # see docs/onnx.md
    ]


def test_every_op_runs_strictly(cases):
    """Strict mode runs the timed tile program, so this also gives each op a cost."""
    seen, chosen = Counter(), []
    for case in filter(in_scope, cases):
        seen[op := case.model.graph.node[0].op_type] += len(case.model.graph.node) == 1
        chosen += [case] * (seen[op] == len(case.model.graph.node) == 1)
    assert len(chosen) > 100
    assert [case.name for case in chosen if outcome(case, strict=True) != "passed"] == []
