"""A report gives an expected error only for work like that which was measured."""

import pytest

import npusim
from npusim.ir import BF16, F32
from npusim.target import load_target
from tests.timing.toy import linear

INTEGER = {"weights": "int8", "activations": "int8:static"}


def claim(graph, target="tpu-v6e", **options):
    return npusim.compile(graph, target, **options).estimate().calibration


def expected(target, work, name):
    (entry,) = (entry for entry in load_target(target).calibration.evidence if entry.work == work)
    return f"expect an error of about {entry.error:.0%}, the mean over {entry.rows} held-out measurements of {name}"


def test_a_product_has_the_error_of_products():
    product, same = linear(512, 512, 512, BF16), {"cores": 1, "description": "the same chip"}
    assert claim(product) == claim(product, set=same) == expected("tpu-v6e", "matmul", "single matmuls")


def test_a_network_has_an_error_only_as_it_was_measured():
    graph = npusim.load("resnet18")
    assert claim(graph, "rk3588", **INTEGER, set={"cores": 1}) == expected(
        "rk3588", "model", "whole networks"
    )
    assert (
        claim(graph, "rk3588", **INTEGER) == "extrapolated: whole networks were measured only with cores = 1"
    )


@pytest.mark.parametrize(
    ("graph", "options", "reason"),
    [
        (linear(512, 512, 512, F32), {}, "not measured in f32 x f32"),
        (linear(65536, 65536, 512, BF16), {}, "of this size and shape"),
        (linear(512, 512, 512, BF16), {"target": "intel-npu4"}, "no held-out measurement of single matmuls"),
        (linear(512, 512, 512, BF16), {"set": {"cores": 4}}, "no longer the one"),
        (linear(512, 512, 512, BF16), {"set": {"stack.op_seconds": 1e-6}}, "no longer the one"),
        (linear(512, 512, 512, BF16), {"target": "generic"}, "uncalibrated"),
    ],
)
def test_other_work_gets_a_reason_and_no_figure(graph, options, reason):
    text = claim(graph, **options)
    assert reason in text and "%" not in text


def test_each_phase_of_a_decoder_has_its_own_error_under_its_own_stack():
    options = {"weights": "int8", "activations": "int8", "new_tokens": 3}
    request = npusim.llm.estimate("qwen3-0.6b", "rk3588", **options)
    assert request.prefill.calibration == expected("rk3588", "prefill", "prefills")
    assert request.decode.calibration == expected("rk3588", "decode", "decode steps")
    assert (
        "%"
        not in npusim.llm.estimate(
            "qwen3-0.6b", "rk3588", **options, set={"stack.name": "rknn"}
        ).decode.calibration
    )
