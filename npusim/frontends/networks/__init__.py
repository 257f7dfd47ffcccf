"""Well-known networks by name. They have shapes and no weights, which is all that an estimate needs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.frontends.networks import classifiers, detectors, transformers
from npusim.frontends.networks.layers import Layers
from npusim.ir import F32, I64, DType, Graph, Shape, Value, require


class Network(NamedTuple):
    build: Callable[[Layers, Value], Value | list[Value]]
    shape: Shape = (1, 3, 224, 224)
    dtype: DType = F32


_DEPTH_50, _COCO = (3, 4, 6, 3), (1, 3, 640, 640)

NETWORKS = {
    "resnet18": Network(partial(classifiers.resnet, depths=(2, 2, 2, 2))),
    "resnet50": Network(partial(classifiers.resnet, depths=_DEPTH_50, widening=1)),
    "resnet50_v2": Network(partial(classifiers.resnet_v2, depths=_DEPTH_50)),
    "wide_resnet50_2": Network(partial(classifiers.resnet, depths=_DEPTH_50, widening=2)),
    "resnext50_32x4d": Network(partial(classifiers.resnet, depths=_DEPTH_50, widening=2, groups=32)),
    "densenet121": Network(partial(classifiers.densenet, depths=(6, 12, 24, 16))),
    "googlenet": Network(classifiers.googlenet),
    "squeezenet1_1": Network(classifiers.squeezenet),
    "shufflenet_v2_x0_5": Network(partial(classifiers.shufflenet, widths=(48, 96, 192))),
    "mobilenet_v2": Network(classifiers.mobilenet_v2),
    "mobilenet_v3_small": Network(classifiers.mobilenet_v3_small),
    "efficientnet_b0": Network(partial(classifiers.efficientnet, widening=1, deepening=1)),
    "efficientnet_b4": Network(partial(classifiers.efficientnet, widening=1.4, deepening=1.8)),
    "convnext_tiny": Network(partial(classifiers.convnext, width=96, depths=(3, 3, 9, 3))),
    "vit_b_16": Network(partial(transformers.vit, width=768, depth=12)),
    "bert_base_128": Network(
        partial(transformers.bert, width=768, depth=12, vocabulary=28996), (1, 128), I64
    ),
    "bert_base_384_mlm": Network(
        partial(transformers.bert, width=768, depth=12, vocabulary=30522, predicts=True), (1, 384), I64
    ),
    "gpt2_forward": Network(partial(transformers.gpt2, width=768, depth=12, vocabulary=50257), (1, 128), I64),
    "bert_block": Network(transformers.bert_block, (1, 512, 768)),
    "yolov5s_relu_heads": Network(partial(detectors.yolov5_heads, size="s", activation="relu"), _COCO),
    **{f"yolov5{size}_heads": Network(partial(detectors.yolov5_heads, size=size), _COCO) for size in "nsml"},
    **{f"yolov8{size}": Network(partial(detectors.yolov8, size=size), _COCO) for size in "nsml"},
    **{
        f"yolov8{size}_heads": Network(partial(detectors.yolov8, size=size, heads=True), _COCO)
        for size in "nsml"
    },
}


def _spelling(name: str) -> str:
    """Case and separators do not count, so `ResNet-50` is `resnet50`."""
    return name.lower().replace("_", "").replace("-", "")


_SPELLINGS = {_spelling(name): network for name, network in NETWORKS.items()}


def is_network(name: str) -> bool:
    return _spelling(name) in _SPELLINGS


def load_network(name: str, shapes: Mapping[str, int | Sequence[int]] | None = None) -> Graph:
    """Its one input is called `input`, and `shapes` may give that another size."""
    network, shapes = _SPELLINGS[_spelling(name)], shapes or {}
    shape, usual = shapes.get("input", network.shape), "x".join(map(str, network.shape))
    hint = f"{name} takes one shape, as in --shape input={usual}"
    require(set(shapes) <= {"input"} and isinstance(shape, Sequence), hint)
    assert isinstance(shape, Sequence)
    require(len(shape) == len(network.shape) and min(shape) > 0, hint)
    layers = Layers()
    try:
        made = network.build(layers, layers.b.input("input", shape, network.dtype))
    except NpusimError as error:
        raise NpusimError(
            f"{name} cannot take an input of that size; its usual one is {usual} ({error})"
        ) from None
    outputs = (
        {f"output{index}": x for index, x in enumerate(made)} if isinstance(made, list) else {"output": made}
    )
    return layers.b.build(outputs)
