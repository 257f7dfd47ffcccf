"""The files of a checkpoint's folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from npusim.errors import NpusimError
from npusim.files import note_input, read_text
from npusim.ir import require

T = TypeVar("T")

_GPTQ_CONFIG = "quantize_config.json"  # where AutoGPTQ kept its settings before transformers knew them
CONFIG_FILES = ("config.json", _GPTQ_CONFIG)
TEXT_FILES = (
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "generation_config.json",
)  # fmt: skip
# The first that a folder has holds its weights. Quantising tools put their settings into the file's name.
WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "*.safetensors",
)  # fmt: skip


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path, patterns: Iterable[str] = WEIGHT_FILES) -> list[Path]:
    """The files that hold the weights. An index stands for its shards, whether or not they are there."""
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    if not found or found[0].suffix != ".json":
        return found
    shards = sorted(set(read_json(found[0], _Index).weight_map.values()))
    require(all(Path(shard).name == shard for shard in shards), f"{found[0]} names a file elsewhere")
    return [folder / shard for shard in shards]


def read_config(path: Path) -> dict[str, Any]:
    # An estimate reads none of the other files, and must not write over them either.
    note_input(*weight_files(path.parent), *(path.with_name(name) for name in (*TEXT_FILES, *WEIGHT_FILES)))
    written = read_json(path, dict[str, Any])
    if "quantization_config" not in written and (own := path.with_name(_GPTQ_CONFIG)).exists():
        written["quantization_config"] = {"quant_method": "gptq", **read_json(own, dict[str, Any])}
    return written


def read_json(path: Path, type: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=type)
    except (RecursionError, msgspec.DecodeError) as error:
        raise NpusimError(f"{path} is not the JSON that a checkpoint holds: {error}") from None
