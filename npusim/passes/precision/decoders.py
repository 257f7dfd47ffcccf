"""The types of a checkpoint on a target: what it computes in, and what its KV cache holds."""

from dataclasses import replace
from typing import NamedTuple

from npusim.errors import suggest
from npusim.ir import BF16, F16, F32, DType, Graph, require
from npusim.ir.decoders import DecoderGraph
from npusim.ops.matmul import activation_format
from npusim.passes.options import Options
from npusim.quant import Format
from npusim.target import Target
from npusim.target.stacks import for_decoders

_FLOATS = {"fp32": F32, "fp16": F16, "bf16": BF16}
_CACHES: dict[str, DType | Format] = {**_FLOATS, "int8": activation_format(None)}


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
    if kv_cache is not None:
        require(
            kv_cache in _CACHES, f"'{kv_cache}' is not a type for the KV cache; {suggest(kv_cache, _CACHES)}"
        )
    return DecoderTypes(None if amp == "fp32" else amp, compute, _CACHES[kv_cache] if kv_cache else compute)


def with_decoder_types(graph: Graph, target: Target, options: Options) -> tuple[Graph, Options]:
    """A checkpoint's graph with its types chosen, and the options that lower it so. Others stay as they are."""
    if not isinstance(graph, DecoderGraph):
        require(options.kv_cache is None, "this model states the types of its states; leave out --kv-cache")
        return graph, options
    amp, compute, cache = decoder_types(target, options)
    return graph.retyped(compute, cache), replace(options, amp=amp)
