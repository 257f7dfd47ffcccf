"""Finds a checkpoint: in a folder, on the Hugging Face Hub, or among the shipped shapes."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.files import note_input, read_text
from npusim.frontends.checkpoint.families import FAMILIES
from npusim.ir import require

T = TypeVar("T")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OTHER_MODELS = (".onnx", ".mlir", ".csv")
_GPTQ_CONFIG = "quantize_config.json"  # where AutoGPTQ kept its settings before transformers knew them
_TEXT_FILES = ["*.json", "chat_template.jinja", "tokenizer.model"]
# An estimate reads none of these, and must not write over them either.
_OWN_FILES = ["*model*.safetensors*", "pytorch_model*.bin*", "*config.json", "tokenizer*", "chat_template.*"]


@cache
def shipped_shapes() -> dict[str, dict[str, Any]]:
    """The config.json of each short name."""
    return tomllib.loads(Path(__file__).with_name("shapes.toml").read_text(encoding="utf-8"))


def is_checkpoint(model: str) -> bool:
    """Whether a model's name stands for a checkpoint rather than for a graph in a file."""
    path = Path(model)
    if path.exists():
        return path.is_dir() or path.suffix == ".json"
    if path.suffix.lower() in _OTHER_MODELS:
        return False
    return bool(_HUB_NAME.fullmatch(model)) or model.partition(":")[0].lower() in {
        *shipped_shapes(),
        *FAMILIES,
    }


def find_checkpoint(model: str, weights: bool) -> tuple[dict[str, Any], str, Path | None]:
    """The config's contents, its name for messages, and the folder of the other files if there is one."""
    path = Path(model)
    if not path.exists():
        if not _HUB_NAME.fullmatch(model):
            return _described(model), model, None
        path = _download(model, weights)
    config = path / "config.json" if path.is_dir() else path
    note_input(*(file for pattern in _OWN_FILES for file in config.parent.glob(pattern)))
    written = read_json(config, dict[str, Any])
    if "quantization_config" not in written and (own := config.with_name(_GPTQ_CONFIG)).exists():
        written["quantization_config"] = {"quant_method": "gptq", **read_json(own, dict[str, Any])}
    return written, str(config), config.parent if config.name == "config.json" else None


def read_json(path: Path, type: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=type)
    except (RecursionError, msgspec.DecodeError) as error:
        raise NpusimError(f"{path} is not the JSON that a checkpoint holds: {error}") from None


def _described(model: str) -> dict[str, Any]:
    """A short name or a family, then any settings: `qwen3-8b:num_hidden_layers=4,head_dim=64`."""
    name, _, changes = model.partition(":")
    known = {family: {"model_type": family, "dtype": "float16"} for family in FAMILIES} | shipped_shapes()
    require(
        name.lower() in known,
        f"'{model}' is not a folder, a Hugging Face name (owner/model) or a shipped shape; "
        + suggest(name.lower(), shipped_shapes()),
    )
    settings = dict(known[name.lower()])
    for change in filter(None, changes.split(",")):
        key, _, value = change.partition("=")
        try:
            settings[key.strip()] = msgspec.json.decode(value)
        except (RecursionError, msgspec.DecodeError):
            raise NpusimError(f"{model}: write {change!r} as key=value, with a JSON value") from None
    return settings


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shows only if there is something to wait for."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"delay": 1, "leave": False})  # type: ignore[no-untyped-call]

    def fetch(wanted: list[str]) -> Path:
        copies = ["*/*", "consolidated*"]  # of the weights, in other layouts
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=copies, tqdm_class=Bar))

    try:
        if not weights:
            return fetch(["config.json", _GPTQ_CONFIG])
        folder = fetch([*_TEXT_FILES, "*.safetensors"])
        return folder if any(folder.glob("*.safetensors")) else fetch(["pytorch_model*.bin"])
    except Exception as error:  # the client lets the errors of its transport through
        reason = str(error).strip().partition("\n")[0]
        raise NpusimError(
            f"'{name}' is not a folder, and cannot be fetched from Hugging Face: {reason}"
        ) from None
