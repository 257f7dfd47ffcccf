"""The `quantization_config` of GPTQ, AWQ and compressed-tensors checkpoints: how each linear is packed."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from npusim.errors import NpusimError
from npusim.ir import DType, require
from npusim.ops.groupwise import scale_type
from npusim.quant import Format, integer
from npusim.quant.format import ZeroKind


@dataclass(frozen=True)
class Packing:
    layout: Literal["gptq", "gptq_v2", "awq", "pack-quantized"]
    bits: int
    group: int | None
    symmetric: bool
    reordered: bool = False  # groups are scattered along a row

    def format(self, scale: DType) -> Format:
        zero: ZeroKind = "none" if self.symmetric else "point"
        return Format(integer(self.bits), self.symmetric, self.group, scale_type(scale), zero)


def _group(size: int | None) -> int | None:
    return None if size == -1 else size


# Keys that are not listed below record how the codes were chosen. Those listed as None would change
# what the codes mean, and the tensors' names and shapes are checked against the rest.
class _Gptq(msgspec.Struct, tag_field="quant_method", tag="gptq"):
    bits: Literal[4, 8]
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, None] | None = None
    rotation: None = None

    def packing(self, module: str) -> Packing | None:
        chosen = tuple(name for names in self.modules_in_block_to_quantize or [[""]] for name in names)
        if not (self.lm_head if module == "lm_head" else module.endswith(chosen)):
            return None
        layout = self.checkpoint_format or self.format or "gptq"
        return Packing(layout, self.bits, _group(self.group_size), self.sym, self.desc_act)


class _Awq(msgspec.Struct, tag_field="quant_method", tag="awq"):
    bits: Literal[4] = 4
    group_size: int = 128
    zero_point: bool = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    modules_to_not_convert: list[str] | None = None

    def packing(self, module: str) -> Packing | None:
        if any(name in module for name in ["lm_head", *(self.modules_to_not_convert or [])]):
            return None
        return Packing("awq", self.bits, _group(self.group_size), not self.zero_point)


class _Codes(msgspec.Struct):
    num_bits: Literal[4, 8]
    type: Literal["int"] = "int"
    strategy: Literal["group", "channel"] | None = None
    group_size: int | None = None
    symmetric: bool = True
    actorder: str | bool | None = None
    block_structure: None = None


class _Scheme(msgspec.Struct):
    targets: list[str]
    weights: _Codes
    input_activations: None = None
    output_activations: None = None


class _CompressedTensors(msgspec.Struct, tag_field="quant_method", tag="compressed-tensors"):
    format: Literal["pack-quantized"]
    config_groups: dict[str, _Scheme]
    ignore: list[str] | None = None
    kv_cache_scheme: None = None
    sparsity_config: dict[str, None] | None = None
    transform_config: dict[str, None] | None = None

    def packing(self, module: str) -> Packing | None:
        def named(targets: list[str]) -> bool:
            return any(re.match(x[3:], module) if x.startswith("re:") else x == module for x in targets)

        schemes = self.config_groups.values()
        # A scheme that names the module goes before one for every linear.
        matches = [s for s in schemes if named(s.targets)] + [s for s in schemes if "Linear" in s.targets]
        if not matches or named(self.ignore or []):
            return None
        codes = matches[0].weights
        group = None if codes.strategy == "channel" else _group(codes.group_size)
        return Packing(self.format, codes.num_bits, group, codes.symmetric, codes.actorder in ("group", True))


def parse_packings(written: dict[str, Any] | None, where: str) -> Callable[[str], Packing | None]:
    """A function that tells, from a linear's name, how it is packed, if at all."""
    if not written:
        return lambda module: None
    refusal = f"{where}: this 'quantization_config' is not implemented"
    method = written.get("quant_method")
    require(
        method in ("gptq", "awq", "compressed-tensors"),
        f"{refusal}: its quant_method is {method!r}; use a gptq, awq, compressed-tensors or float checkpoint",
    )

    def packing(module: str) -> Packing | None:
        try:
            return settings.packing(module)
        except re.error as error:
            raise NpusimError(f"{refusal}: {error.pattern!r} is not a regular expression") from None

    try:
        settings: _Gptq | _Awq | _CompressedTensors = msgspec.convert(
            written, _Gptq | _Awq | _CompressedTensors
        )
    except msgspec.ValidationError as error:
        raise NpusimError(f"{refusal}: {error}") from None
    return packing
