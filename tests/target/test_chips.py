"""The shipped targets, against their data sheets."""

import pytest

import npusim
from npusim import NpusimError
from npusim.frontends.networks.layers import Layers
from npusim.target import load_target, shipped_targets
from tests.timing.toy import linear


@pytest.mark.parametrize(
    ("name", "operand", "tops"),
    [
        ("tpu-v3", "bf16", 123 / 2),
        ("tpu-v4", "bf16", 275),
        ("rk3588", "i8", 6.1),
        ("gemmini", "i8", 0.512),
        ("rk3576", "i8", 6.1),
        ("tpu-v6e", "bf16", 918),
        ("amd-xdna2", "i8", 50.5),
        ("ethos-u85", "i8", 4.1),
    ],
)
def test_peaks_are_the_data_sheets(name, operand, tops):
    target = load_target(name)
    assert 2 * target.macs_per_cycle(operand) * target.clock_hz == pytest.approx(tops * 1e12, rel=0.01)


@pytest.mark.parametrize(
    ("name", "taken", "refused", "alternative"),
    [
        ("rk3588", ("int8:g128", "int8"), ("int4", None), "int8 per channel or in groups of 128"),
        ("rk3576", ("int4:g32", None), ("int4:asym", None), "in groups of 64"),
        ("rk3576", ("int8", "int8"), ("int4", "int8"), "symmetric, with float activations"),
        ("intel-npu4", ("int4:g128", None), ("int4:asym", None), "symmetric"),
        ("tpu-v4", ("int8", None), ("int4", None), "int8 per channel"),
        ("tpu-v3", (None, None), ("int8", None), "no quantised weights"),
    ],
)
def test_weight_formats(name, taken, refused, alternative):
    graph = linear(4, 64, 512)
    assert npusim.compile(graph, name, weights=taken[0], activations=taken[1]).estimate().complete
    with pytest.raises(NpusimError, match=f"It takes .*{alternative}"):
        npusim.compile(graph, name, weights=refused[0], activations=refused[1])


@pytest.mark.parametrize("name", shipped_targets())
def test_an_integer_network_runs_whole_on_every_chip_that_has_integers(name):
    graph, options = (
        npusim.load("squeezenet1_1", {"input": (1, 3, 32, 32)}),
        {"weights": "int8", "activations": "int8:static"},
    )
    if name == "tpu-v3":
        with pytest.raises(NpusimError, match="no quantised weights"):
            npusim.compile(graph, name, **options)
    else:
        assert npusim.compile(graph, name, no_host=True, **options).lowered.graph.ops


def test_a_leaky_relu_costs_a_rockchip_no_more_than_a_relu_and_a_curve_does():
    def cycles(activation):
        layers = Layers()
        y = layers.conv(layers.conv(layers.b.input("x", (1, 64, 64, 64)), 64, 1, 1, activation), 64)
        options = {"weights": "int8", "activations": "int8:static"}
        return npusim.compile(layers.b.build({"y": y}), "rk3588", **options).estimate().cycles

    assert cycles("leaky_relu") == pytest.approx(cycles("relu"), rel=0.02)
    assert min(cycles("silu"), cycles("hard_swish")) > 1.3 * cycles("relu")
