"""A checkpoint's `quantization_config`: how each linear is packed."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.frontends.checkpoint.positions import Size
from npusim.ir import F16, F32, DType, require
from npusim.ops.groupwise import scale_type
from npusim.quant import Format, integer
from npusim.quant.encodings import Encoding, encoding
from npusim.quant.format import ZeroKind


@dataclass(frozen=True)
class Packing:
    layout: Literal["gptq", "gptq_v2", "awq", "pack-quantized", "plain"]
    """`plain` keeps the codes row by row, in bytes or nibbles."""
    encoding: Encoding
    group: int | None = None
    symmetric: bool = True
    reordered: bool = False  # groups are scattered along a row
    scale: DType | None = F16  # what a config alone suggests; None for the type of the model
    rows: int | None = 1  # that share each scale; None for all

    def format(self, scale: DType) -> Format:
        zero: ZeroKind = "none" if self.symmetric else "point"
        return Format(self.encoding, self.symmetric, self.group, scale_type(scale), zero)


def _group(size: int | None) -> int | None:
    return None if size == -1 else size


def _named(module: str, patterns: list[str] | None) -> bool:
    """Whether transformers would take a list of modules to name this one."""
    return any(re.match(pattern, module) or module.endswith(pattern) for pattern in patterns or ())


# Keys that are not listed below record how the codes were chosen. Those listed as None would change
# what the codes mean, and the tensors' names and shapes are checked against the rest.
class _Method(msgspec.Struct, tag_field="quant_method"):
    def packing(self, module: str) -> Packing | None:
        return None

    @property
    def quantises_activations(self) -> bool:
        return False


class _Gptq(_Method, tag="gptq"):
    bits: Literal[2, 4, 8]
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
        return Packing(layout, integer(self.bits), _group(self.group_size), self.sym, self.desc_act)


class _Awq(_Method, tag="awq"):
    bits: Literal[4] = 4
    group_size: int = 128
    zero_point: bool = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    modules_to_not_convert: list[str] | None = None

    def packing(self, module: str) -> Packing | None:
        if any(name in module for name in ["lm_head", *(self.modules_to_not_convert or [])]):
            return None
        return Packing("awq", integer(self.bits), _group(self.group_size), not self.zero_point)


class _Fp8(_Method, tag="fp8"):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def packing(self, module: str) -> Packing | None:
        if _named(module, ["lm_head", *(self.modules_to_not_convert or self.ignored_layers or [])]):
            return None
        rows, group = self.weight_block_size or (None, None)
        return Packing("plain", encoding("fp8"), group, scale=F32, rows=rows)

    @property
    def quantises_activations(self) -> bool:
        return True


class _Mxfp4(_Method, tag="mxfp4"):
    def packing(self, module: str) -> Packing | None:
        return Packing("plain", encoding("mxfp4")) if ".experts." in module else None


class _Codes(msgspec.Struct):
    num_bits: Literal[2, 3, 4, 5, 6, 8]
    type: Literal["int", "float"] = "int"
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    symmetric: bool = True
    actorder: str | bool | None = None
    block_structure: tuple[Size, Size] | None = None


_Compression = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized",
]  # fmt: skip


class _Scheme(msgspec.Struct):
    targets: list[str]
    weights: _Codes
    format: _Compression | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: None = None


class _CompressedTensors(_Method, tag="compressed-tensors"):
    format: Literal[_Compression, "mixed-precision"]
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
        codes, layout = matches[0].weights, matches[0].format or self.format
        rows, group = {
            "tensor": (None, None), "channel": (1, None), "block": codes.block_structure or (1, None),
        }.get(codes.strategy or "", (1, _group(codes.group_size)))  # fmt: skip
        if layout == "pack-quantized":
            require(
                codes.type == "int" and rows == 1, "pack-quantized takes the type int, by channel or group"
            )
            reordered = codes.actorder in ("group", True)
            return Packing("pack-quantized", integer(codes.num_bits), group, codes.symmetric, reordered, None)
        require(codes.symmetric, f"{layout} weights must be symmetric")
        kind = layout.partition("-")[0]  # the microscaled layouts begin with their encoding
        name = kind if "fp" in kind else f"{'int' if codes.type == 'int' else 'fp'}{codes.num_bits}"
        require("fp" in kind or codes.num_bits == 8, f"{layout} weights must have 8 bits")
        return Packing("plain", encoding(name), group, scale=None, rows=rows)

    @property
    def quantises_activations(self) -> bool:
        return any(scheme.input_activations for scheme in self.config_groups.values())


_Methods = _Gptq | _Awq | _Fp8 | _Mxfp4 | _CompressedTensors


class Packings:
    """Tells, from a linear's name, how it is packed, if at all."""

    def __init__(self, written: dict[str, Any] | None, where: str) -> None:
        self._refusal, self._method = f"{where}: this 'quantization_config' is not implemented", _Method()
        if written:
            method, known = written.get("quant_method"), [x.__struct_config__.tag for x in get_args(_Methods)]
            require(method in known, f"{self._refusal}: its quant_method is {method!r}; {suggest('', known)}")
            try:
                self._method = msgspec.convert(written, _Methods)
            except msgspec.ValidationError as error:
                raise NpusimError(f"{self._refusal}: {error}") from None
        self.quantises_activations = self._method.quantises_activations

    def __call__(self, module: str) -> Packing | None:
        try:
            return self._method.packing(module)
        except re.error as error:
            raise NpusimError(f"{self._refusal}: {error.pattern!r} is not a regular expression") from None
        except NpusimError as error:
            raise NpusimError(f"{self._refusal}: {error}") from None
