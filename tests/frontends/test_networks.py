"""Networks by name, against the sizes that their authors publish."""

import json
import re
from math import prod
from pathlib import Path

import pytest

import npusim
from npusim import NpusimError
from npusim.frontends.networks import NETWORKS
from npusim.ir.traits import is_matrix

# Billions of multiply-adds, from torchvision's and Ultralytics' tables. Those of YOLO count two for each, and
# also what is not a product.
PUBLISHED = {
    "resnet18": 1.81,
    "resnet50": 4.09,
    "wide_resnet50_2": 11.40,
    "resnext50_32x4d": 4.23,
    "densenet121": 2.83,
    "googlenet": 1.50,
    "squeezenet1_1": 0.35,
    "shufflenet_v2_x0_5": 0.04,
    "mobilenet_v2": 0.30,
    "efficientnet_b0": 0.39,
    "convnext_tiny": 4.46,
    "vit_b_16": 17.56,
    "yolov5s_heads": 16.5 / 2,
    "yolov8n": 8.7 / 2,
    "yolov8m": 78.9 / 2,
    "yolov8l": 165.2 / 2,
}


def multiply_adds(op):
    x, w = op.operands[:2]
    depth = {"conv": prod(w.shape[1:]), "matmul": x.shape[-1]}.get(op.kind) or 2 * w.shape[2]
    return op.result.type.size * depth


@pytest.mark.parametrize(("name", "billions"), PUBLISHED.items())
def test_a_network_has_its_published_size(name, billions):
    counted = sum(multiply_adds(op) for op in npusim.load(name).ops if is_matrix(op))
    assert counted / 1e9 == pytest.approx(billions, rel=0.01, abs=0.005)


def test_the_manual_lists_every_network():
    rows = [
        line
        for line in (Path(__file__).parents[2] / "docs/networks.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    assert {name for row in rows for name in re.findall(r"`(\w+)`", row)} == set(NETWORKS)


def test_an_estimate_takes_any_spelling_and_another_shape(cli):
    small, large = (
        json.loads(cli("estimate", "ResNet-18", "--json", "--shape", f"input={batch}x3x64x64").out)
        for batch in (1, 2)
    )
    assert sum(op["macs"] for op in large["ops"]) == 2 * sum(op["macs"] for op in small["ops"]) > 0


def test_a_network_has_no_weights_to_run(cli):
    code, _, err = cli("run", "squeezenet1_1")
    assert (code, "use `estimate`" in err) == (2, True)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"images": (1, 3, 8, 8)}, "--shape input=1x3x224x224"),
        ({"input": 8}, "one shape"),
        ({"input": (1, 3, 2, 2)}, "that size"),
    ],
)
def test_a_wrong_shape_is_refused(shapes, message):
    with pytest.raises(NpusimError, match=message):
        npusim.load("squeezenet1_1", shapes)
