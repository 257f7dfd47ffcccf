"""Whole networks that Arm's and LLVM's tools wrote, against the outputs of Arm's reference model."""

import re

import numpy as np
import pytest

import npusim
from tests.frontends.tosa.networks import SAMPLES
from tests.ir.test_printed import reprinted

FORMS = [".tosa", "-arm.mlir", "-llvm21.mlir"]


def case(name, form, **options):
    graph, arrays = (
        npusim.load(SAMPLES / f"{name}{form}", **options),
        list(np.load(SAMPLES / f"{name}.npz").values()),
    )
    count = 1 if name == "classifier" else 2
    return graph, dict(zip(graph.inputs, arrays[:count])), arrays[count:]


@pytest.mark.parametrize(("form", "strict"), [*((form, False) for form in FORMS), (".tosa", True)])
def test_an_integer_network_has_the_bits_of_the_reference_model(form, strict):
    graph, feeds, expected = case("classifier", form)
    for ours, theirs in zip(
        npusim.compile(graph).run(feeds, strict=strict).outputs.values(), expected, strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_loops_branches_and_variables_agree_with_the_reference_model(form):
    graph, feeds, (expected,) = case("recurrence", form)
    (ours,) = npusim.compile(graph).run(feeds).outputs.values()
    np.testing.assert_allclose(ours, expected, rtol=1e-6, strict=True)


def test_what_xdsl_prints_of_it_loads(tmp_path):
    (tmp_path / "x.mlir").write_text(reprinted((SAMPLES / "classifier-arm.mlir").read_text()))
    _, feeds, expected = case("classifier", ".tosa")
    outputs = npusim.compile(npusim.load(tmp_path / "x.mlir")).run(feeds).outputs
    np.testing.assert_equal(list(outputs.values()), expected)


def test_a_network_whose_constants_were_elided_is_costed(tmp_path):
    text = (SAMPLES / "classifier-arm.mlir").read_text()
    elided, count = re.subn(r"dense<[^>]{60,}>", "dense_resource<__elided__>", text)
    (tmp_path / "x.mlir").write_text(elided)
    reports = [
        npusim.compile(npusim.load(x)).estimate() for x in (tmp_path / "x.mlir", SAMPLES / "classifier.tosa")
    ]
    assert count > 5
    assert sum(op.macs for op in reports[0].ops) == sum(op.macs for op in reports[1].ops) > 0


def test_ports_keep_their_names_order_layouts_and_dtypes():
    graph = npusim.load(SAMPLES / "classifier-llvm21.mlir")
    ports = [(name, x.shape, x.dtype) for name, x in (graph.inputs | graph.outputs).items()]
    assert ports == [("image", (1, 16, 16, 3), "i8"), ("scores", (1, 5), "i16"), ("label", (1,), "i32")]


def test_only_the_input_is_transposed_and_a_layer_is_one_op():
    graph = npusim.load(SAMPLES / "classifier.tosa")
    assert [op.operands[0] for op in graph.ops if op.kind == "transpose"] == list(graph.inputs.values())
    assert npusim.compile(graph).graph.ops[1].label == "conv+add+requantize+clip"


@pytest.mark.parametrize("form", [".tosa", "-llvm21.mlir"])
def test_variables_may_be_states(form):
    graph, feeds, (expected,) = case("recurrence", form, states=True)
    assert graph.states == {"memory": "memory.next"}
    program, memory = npusim.compile(graph), np.full((1, 1, 4), 0.25, np.float32)
    first, second = (next(iter(program.run(feeds | {"memory": memory}).outputs.values())) for _ in range(2))
    np.testing.assert_allclose(first, expected, rtol=1e-6)
    np.testing.assert_allclose(second, np.exp(memory), rtol=1e-6)
    assert not np.allclose(first, second)


def test_the_parts_of_a_cut_network_compute_the_whole():
    _, feeds, expected = case("classifier", ".tosa")
    whole = npusim.load(SAMPLES / "classifier.tosa")
    (tensor,) = (op.result.name.partition(":")[0] for op in whole.ops if op.kind == "table")
    first = npusim.load(SAMPLES / "classifier.tosa", outputs=[tensor])
    second = npusim.load(SAMPLES / "classifier.tosa", inputs=[tensor])
    assert list(second.inputs) == [tensor]
    outputs = npusim.compile(second).run(npusim.compile(first).run(feeds).outputs).outputs
    np.testing.assert_equal(list(outputs.values()), expected)


def test_the_command_line_runs_it(cli, tmp_path):
    _, feeds, expected = case("classifier", ".tosa")
    np.savez(tmp_path / "in.npz", **feeds)
    assert (
        cli(
            "run",
            SAMPLES / "classifier.tosa",
            "--input",
            tmp_path / "in.npz",
            "--output",
            tmp_path / "out.npz",
        ).code
        == 0
    )
    np.testing.assert_equal(list(np.load(tmp_path / "out.npz").values()), expected)
