"""The types of a checkpoint on a target: what it computes in, and what its KV cache holds."""

from dataclasses import replace
from typing import NamedTuple

from npusim.errors import NpusimError
from npusim.ir import BF16, F16, F32, DType, Graph, require
from npusim.ir.decoders import DecoderGraph
from npusim.ops.matmul import activation_format, run_time_encoding
from npusim.passes.options import Options
from npusim.quant import Format
from npusim.target import Target
from npusim.target.stacks import for_decoders

_FLOATS = {"fp32": F32, "fp16": F16, "bf16": BF16}


class DecoderTypes(NamedTuple):
    amp: str | None
    compute: DType
    cache: DType | Format


def decoder_types(target: Target, options: Options) -> DecoderTypes:
    """Unless the options say otherwise, all follow the float type of the target's own software."""
    amp, kv_cache = options.amp, options.kv_cache
    if amp is None and "amp" not in options.disable and (options.passes is None or "amp" in options.passes):
        amp = for_decoders(target).stack.checkpoint_amp
    compute = _FLOATS.get(str(amp).partition(":")[0].strip().lower(), F32)
    if not target.types.has(compute):
        compute = target.types.float_type or F32
    return DecoderTypes(
        None if amp == "fp32" else amp, compute, compute if kv_cache is None else _cache(kv_cache)
    )


def _cache(text: str) -> DType | Format:
    """A quantised cache has a scale for each head and token, or for each group within them."""
    if text in _FLOATS:
        return _FLOATS[text]
    name, _, group = str(text).partition(":g")
    row = run_time_encoding(name)
    if row is None or (group and (row.scales or not group.isdecimal())):
        raise NpusimError(
            f"'{text}' is not a type for the KV cache; write fp32, fp16, bf16, int8, fp8, int4 or int4:g32"
        )
    return activation_format(int(group) if group else None, row)


def with_decoder_types(graph: Graph, target: Target, options: Options) -> tuple[Graph, Options]:
    """A checkpoint's graph with its types chosen, and the options that lower it so. Others stay as they are."""
    if not isinstance(graph, DecoderGraph):
        require(options.kv_cache is None, "this model states the types of its states; leave out --kv-cache")
        return graph, options
    amp, compute, cache = decoder_types(target, options)
    return graph.retyped(compute, cache), replace(options, amp=amp)
