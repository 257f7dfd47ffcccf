"""The modules that a config calls for, with their weights from files or as mere shapes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.checkpoint.config import Config
from npusim.frontends.checkpoint.packed import read_packed
from npusim.frontends.checkpoint.packings import Packings
from npusim.frontends.checkpoint.stored import by_rows
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import F32, I32, Array, Recipe, Shape, TensorType, require
from npusim.ir.recipes import absent

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
_BLOCK_ROWS = 1024
# Tensors that follow from the config, or that only quantised activations would need.
_UNREAD = (
    "rotary_emb.inv_freq",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".activation_scale",
)


class Slot(NamedTuple):
    name: str
    kind: Literal["embedding", "norm", "linear"]
    shape: Shape
    biased: bool = False


@dataclass(frozen=True)
class Module:
    weight: Recipe
    bias: Recipe | None = None
    order: Recipe | None = None  # of the inputs, where a quantiser has sorted the weight's columns


def slots(config: Config) -> Iterator[Slot]:
    """Every module that has weights. A tied head has none of its own."""
    family, hidden, inner = config.family, config.hidden_size, config.intermediate_size
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if family.gemma else [])]

    def linears(
        block: str, names: tuple[str, ...], widths: Shape, inputs: int, biased: bool
    ) -> Iterator[Slot]:
        for name, width in zip(names, widths if len(names) > 1 else [sum(widths)]):
            yield Slot(f"{block}.{name}", "linear", (width, inputs), biased)

    yield Slot(EMBEDDING, "embedding", (config.vocab_size, hidden))
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention, biased = f"{layer}.self_attn", config.attention_bias
        yield from (Slot(f"{layer}.{norm}_layernorm", "norm", (hidden,)) for norm in norms)
        if family.head_norms:
            yield from (Slot(f"{attention}.{norm}_norm", "norm", (config.head_size,)) for norm in "qk")
        yield from linears(attention, family.qkv, config.qkv_widths, hidden, biased or family.qkv_bias)
        yield from linears(attention, ("o_proj",), (hidden,), config.qkv_widths[0], biased)
        yield from linears(f"{layer}.mlp", family.gate_up, (inner, inner), hidden, config.mlp_bias)
        yield from linears(f"{layer}.mlp", ("down_proj",), (hidden,), inner, config.mlp_bias)
    yield Slot("model.norm", "norm", (hidden,))
    if not config.tie_word_embeddings:
        yield Slot(HEAD, "linear", (config.vocab_size, hidden))


def stored_modules(config: Config, packings: Packings, tensors: CheckpointTensors) -> dict[str, Module]:
    """A tensor that no module uses stands for something that we do not implement, so it is refused."""
    tied = config.tie_word_embeddings
    if tied and f"{EMBEDDING}.weight" not in tensors:  # a file may keep either name of a shared tensor
        tensors.rename(f"{HEAD}.weight", f"{EMBEDDING}.weight")
    modules = {slot.name: _read(slot, packings, tensors) for slot in slots(config)}
    if tied and f"{HEAD}.weight" in tensors:
        # Some files repeat a tied head. Like transformers, we untie one that differs.
        table = modules[EMBEDDING].weight
        head = tensors.take(f"{HEAD}.weight", table.type.shape)
        blocks = (slice(row, row + _BLOCK_ROWS) for row in range(0, config.vocab_size, _BLOCK_ROWS))
        if any(head.array(rows).tobytes() != table.array(rows).tobytes() for rows in blocks):
            modules[HEAD] = Module(head)
    if extra := sorted(name for name in tensors.unused if not name.endswith(_UNREAD)):
        raise NpusimError(
            f"{tensors.folder}: config.json has no use for {len(extra)} of the tensors, such as {extra[0]!r}; "
            "check that it belongs to these weights"
        )
    return _folded(config, modules)


def described_modules(config: Config, packings: Packings) -> dict[str, Module]:
    """Modules of the right types without their values, which is enough to count cycles."""
    modules, dtype = {}, config.stored_dtype
    for name, kind, shape, biased in slots(config):
        weight, order = TensorType(shape, dtype), None
        if kind == "linear" and (packing := packings(name)):
            weight = weight.with_element(packing.format(packing.scale or dtype))
            order = _absent(f"{name}.order", TensorType(shape[1:], I32)) if packing.reordered else None
        bias = _absent(f"{name}.bias", TensorType(shape[:1], dtype)) if biased else None
        modules[name] = Module(_absent(name, weight), bias, order)
    return _folded(config, modules)


def _absent(name: str, type: TensorType) -> Recipe:
    return absent(type, f"'{name}' has a shape but no values; name a checkpoint with weight files")


def _read(slot: Slot, packings: Packings, tensors: CheckpointTensors) -> Module:
    name, kind, shape, biased = slot
    order: Recipe | None = None
    plain = f"{name}.weight" in tensors and tensors[f"{name}.weight"].type.is_float
    if kind == "linear" and not plain and (packing := packings(name)):
        weight, order = read_packed(tensors, name, (shape[0], shape[1]), packing)
    else:
        weight = tensors.take(f"{name}.weight", shape)
    bias = tensors.take(f"{name}.bias", shape[:1]) if biased or f"{name}.bias" in tensors else None
    if bias and not biased:
        # GPTQ tools write a bias of zeros for a linear that has none.
        require(
            not bias.array().any(), f"{tensors.folder}: '{name}' has a bias, but config.json gives it none"
        )
        bias = None
    return Module(weight, bias, order)


def _folded(config: Config, modules: dict[str, Module]) -> dict[str, Module]:
    """Does once to the weights what the model's own code does at every call."""
    if config.family.gemma:
        for name, kind, *_ in slots(config):
            if kind == "norm":
                modules[name] = Module(_mapped(modules[name].weight, lambda gamma: gamma + 1))
    if config.normalised_head:
        head = modules.get(HEAD, modules[EMBEDDING])
        modules[HEAD] = replace(head, weight=_mapped(head.weight, _unit_rows))
    return modules


def _mapped(weight: Recipe, change: Callable[[Array], Array]) -> Recipe:
    wide = weight.dequantise() if weight.type.quantised else weight.cast(F32)
    return by_rows(wide.type, lambda rows: change(wide.array(rows)))


def _unit_rows(rows: Array) -> Array:
    lengths = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
    return np.asarray(rows / np.maximum(lengths, 1e-12).astype(np.float32))
