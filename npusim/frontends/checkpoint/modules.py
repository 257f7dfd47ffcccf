"""A decoder's modules, with their weights from files or as mere shapes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.checkpoint.config import Config
from npusim.frontends.checkpoint.experts import read_fused
from npusim.frontends.checkpoint.packed import read_packed
from npusim.frontends.checkpoint.packings import Packings
from npusim.frontends.checkpoint.slots import EMBEDDING, HEAD, Slot, slots
from npusim.frontends.checkpoint.stored import by_rows
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import F32, I32, Array, Recipe, TensorType, require
from npusim.ir.recipes import absent
from npusim.ops.groupwise import piled

_BLOCK_ROWS = 1024
# Tensors that follow from the config, that only quantised activations would need, or that are not the decoder's.
_UNREAD = re.compile(
    r"(rotary_emb\.inv_freq|\.(input_scale|input_global_scale|input_zero_point|activation_scale)|attn\.(masked_)?bias)$"
    r"|^(model\.)?(vision_tower|multi_modal_projector)\."
)
_TEXT_PART = {
    r"^(model\.)?language_model\.(?=lm_head)": "",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}


@dataclass(frozen=True)
class Module:
    weight: Recipe
    bias: Recipe | None = None
    order: Recipe | None = None  # of the inputs, where a quantiser has sorted the weight's columns


def stored_modules(
    config: Config, packings: Packings, tensors: CheckpointTensors, whole_gammas: bool = False
) -> dict[str, Module]:
    """A tensor that no module uses stands for something that we do not implement, so it is refused."""
    tied = config.tie_word_embeddings
    tensors.respell({**_TEXT_PART, **config.family.tensors})
    if tied and f"{EMBEDDING}.weight" not in tensors:  # a file may keep either name of a shared tensor
        tensors.rename(f"{HEAD}.weight", f"{EMBEDDING}.weight")
    modules = {slot.name: _read(slot, config, packings, tensors) for slot in slots(config)}
    if tied and f"{HEAD}.weight" in tensors:
        # Some files repeat a tied head. Like transformers, we untie one that differs.
        table = modules[EMBEDDING].weight
        head = tensors.take(f"{HEAD}.weight", table.type.shape)
        blocks = (slice(row, row + _BLOCK_ROWS) for row in range(0, config.vocab_size, _BLOCK_ROWS))
        if any(head.array(rows).tobytes() != table.array(rows).tobytes() for rows in blocks):
            modules[HEAD] = Module(head)
    layers = range(config.num_hidden_layers, config.num_hidden_layers + config.num_nextn_predict_layers)
    drafts = tuple(f"model.layers.{index}." for index in layers)  # they guess further tokens, in training
    if extra := sorted(x for x in tensors.unused if not (_UNREAD.search(x) or x.startswith(drafts))):
        raise NpusimError(
            f"{tensors.folder}: config.json has no use for {len(extra)} of the tensors, such as {extra[0]!r}; "
            "check that it belongs to these weights"
        )
    return _folded(config, modules, whole_gammas)


def described_modules(config: Config, packings: Packings) -> dict[str, Module]:
    """Modules of the right types without their values, which is enough to count cycles."""
    modules, dtype = {}, config.stored_dtype
    for name, kind, shape, biased in slots(config):
        weight, order = TensorType(shape, dtype), None
        if kind in ("linear", "experts") and (packing := packings(name.replace(".experts.", ".experts.0."))):
            weight = weight.with_element(packing.format(packing.scale or dtype))
            order = (
                _absent(f"{name}.order", TensorType(shape[1:], I32))
                if packing.reordered and kind == "linear"
                else None
            )
        bias = _absent(f"{name}.bias", TensorType(shape[:-1] or shape, dtype)) if biased else None
        modules[name] = Module(_absent(name, weight), bias, order)
    return _folded(config, modules)


def _absent(name: str, type: TensorType) -> Recipe:
    return absent(type, f"'{name}' has a shape but no values; name a checkpoint with weight files")


def _read(slot: Slot, config: Config, packings: Packings, tensors: CheckpointTensors) -> Module:
    name, kind, shape, biased = slot
    if kind == "vector":
        return Module(tensors.take(name, shape))
    if kind == "experts" and f"{name}.weight" not in tensors:
        return _read_experts(slot, config, packings, tensors)
    order: Recipe | None = None
    plain = f"{name}.weight" in tensors and tensors[f"{name}.weight"].type.is_float
    if kind in ("linear", "router") and not plain and (packing := packings(name)):
        weight, order = read_packed(tensors, name, (shape[0], shape[1]), packing)
    elif kind == "linear" and config.family.gpt2 and name != HEAD:
        weight = tensors.take(f"{name}.weight", shape[::-1]).transpose((1, 0))
    else:
        weight = tensors.take(f"{name}.weight", shape)
    bias = tensors.take(f"{name}.bias", shape[:-1] or shape) if biased or f"{name}.bias" in tensors else None
    if bias and not biased:
        # GPTQ tools write a bias of zeros for a linear that has none.
        require(
            not bias.array().any(), f"{tensors.folder}: '{name}' has a bias, but config.json gives it none"
        )
        bias = None
    return Module(weight, bias, order)


def _read_experts(slot: Slot, config: Config, packings: Packings, tensors: CheckpointTensors) -> Module:
    block, _, role = slot.name.rpartition(".")
    if any(f"{block}.down_proj{suffix}" in tensors for suffix in ("", "_blocks")):
        return Module(*read_fused(tensors, block, role, slot.shape, config.family.gpt_oss))
    names = (f"{block}.{expert}.{role}" for expert in range(slot.shape[0]))
    parts = [_read(Slot(name, "linear", slot.shape[1:]), config, packings, tensors) for name in names]
    require(
        all(part.order is None and part.weight.type == parts[0].weight.type for part in parts),
        f"{tensors.folder}: the experts of '{block}' must have one format, and inputs in their own order",
    )
    return Module(piled([part.weight for part in parts]))


def _folded(config: Config, modules: dict[str, Module], whole_gammas: bool = False) -> dict[str, Module]:
    """Does once to the weights what the model's own code does at every call."""
    if config.family.gemma and not whole_gammas:
        for name, kind, *_ in slots(config):
            if kind == "norm":
                modules[name] = Module(_mapped(modules[name].weight, lambda gamma: gamma + 1))
    for name in [name for name in modules if name.endswith(".kv_b_proj")]:
        # Latent attention applies each head's part to its queries and to its result, instead of to the cache.
        weight, plain = modules.pop(name).weight, config.qk_nope_head_dim
        weight = weight.dequantise().cast(config.stored_dtype) if weight.type.quantised else weight
        heads, size, latent = config.num_attention_heads, plain + config.v_head_dim, weight.type.shape[1]
        for role, rows in (("k", range(plain)), ("v", range(plain, size))):
            part = weight.reshape((heads, size, latent)).crop((range(heads), rows, range(latent)))
            modules[name.replace("kv_b", f"{role}_b")] = Module(part)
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
