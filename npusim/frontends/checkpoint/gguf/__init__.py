"""GGUF files, as checkpoints. The `gguf` package reads their headers, and their blocks keep their codes."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from npusim.errors import NpusimError
from npusim.files import note_input
from npusim.frontends.checkpoint.config import Config, parse_config
from npusim.frontends.checkpoint.gguf.architectures import TENSORS, architecture, written_config
from npusim.frontends.checkpoint.gguf.blocks import BLOCK_TYPES, StoredBlocks
from npusim.frontends.checkpoint.stored import Stored
from npusim.frontends.checkpoint.tensors import CheckpointTensors
from npusim.ir import U8, DType, TensorType, require
from npusim.weight_files import WeightFile

_FLOATS = ("F32", "F16", "BF16")


class Gguf(NamedTuple):
    config: Config
    tensors: CheckpointTensors
    metadata: dict[str, Any]


def read_gguf(path: Path) -> Gguf:
    from gguf import GGUFReader

    note_input(path)
    try:
        file, reader = WeightFile(path), GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (OSError, ValueError, IndexError, KeyError, OverflowError, MemoryError, RecursionError) as error:
        raise NpusimError(f"{path} is not a whole GGUF file: {error}; download it again") from None
    try:
        require(reader.byte_order == "I", "it is big-endian; convert it with gguf-convert-endian")
        require(
            metadata.get("split.count", 1) <= 1,
            "it is one part of several; join them with llama-gguf-split --merge",
        )
        kind = architecture(metadata)
        tensors = CheckpointTensors(path, {tensor.name: _stored(file, tensor) for tensor in reader.tensors})
        tensors.respell(
            {rf"\b{theirs}\b": ours for theirs, ours in [*kind.tensors.items(), *TENSORS.items()]}
        )
        written = written_config(metadata, tensors)
    except NpusimError as error:
        raise NpusimError(f"{path}: {error}") from None
    config = parse_config(written, str(path))
    return Gguf(
        msgspec.structs.replace(config, rope_interleave=kind.interleaved, ignored=()), tensors, metadata
    )


def _stored(file: WeightFile, tensor: Any) -> Stored:
    from gguf import GGML_QUANT_SIZES

    kind, shape = tensor.tensor_type.name, tuple(map(int, reversed(tensor.shape)))
    if "gate_inp_shexp" in tensor.name:  # a matrix of one row, which is stored as a vector
        shape = (1, shape[-1])
    if kind in _FLOATS:
        return Stored.row_major(file, TensorType(shape, DType(kind.lower())), int(tensor.data_offset))
    require(
        kind in BLOCK_TYPES, f"{tensor.name!r} is {kind}; use a file in {', '.join([*_FLOATS, *BLOCK_TYPES])}"
    )
    (format, split), (count, size) = BLOCK_TYPES[kind], GGML_QUANT_SIZES[tensor.tensor_type]
    octets = Stored.row_major(
        file, TensorType((*shape[:-1], shape[-1] // count, size), U8), int(tensor.data_offset)
    )
    return StoredBlocks(file, TensorType(shape, format), octets.offset, (), octets=octets, split=split)
