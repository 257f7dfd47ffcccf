"""What a model's name stands for: a folder, a model on the Hugging Face Hub, or a shipped shape."""

import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.frontends.checkpoint.config import Config, parse_config
from npusim.frontends.checkpoint.families import FAMILIES
from npusim.frontends.checkpoint.files import read_config
from npusim.frontends.checkpoint.hub import HUB_FILE, HUB_NAME, download, download_file
from npusim.frontends.formats import format_of
from npusim.ir import require


@cache
def shipped_shapes() -> dict[str, dict[str, Any]]:
    """The config.json of each short name."""
    return tomllib.loads(Path(__file__).with_name("shapes.toml").read_text(encoding="utf-8"))


def is_checkpoint(model: str) -> bool:
    """Whether a model's name stands for a checkpoint rather than for a graph in a file."""
    path = Path(model)
    if _is_gguf(model):
        return True
    if path.exists():
        return path.is_dir() or path.suffix == ".json"
    if format_of(path):
        return False
    return bool(HUB_NAME.fullmatch(model)) or model.partition(":")[0].lower() in {
        *shipped_shapes(),
        *FAMILIES,
    }


def _is_gguf(model: str) -> bool:
    if Path(model).is_file():
        with suppress(OSError), open(model, "rb") as file:
            if file.read(4) == b"GGUF":
                return True
    return (
        any(name.lower().endswith(".gguf") for name in (model, model.partition("@")[0]))
        and not Path(model).is_dir()
    )


def find_gguf(model: str) -> Path | None:
    """A GGUF file by its path, or on the Hub as `owner/model/file.gguf`."""
    if not _is_gguf(model):
        return None
    if Path(model).exists():
        return Path(model)
    require(
        HUB_FILE.fullmatch(model),
        f"there is no file {model}; one on Hugging Face is named owner/model/file.gguf",
    )
    return download_file(model)


def find_checkpoint(model: str, weights: bool) -> tuple[Config, Path | None]:
    """The config, and the folder of the other files if there is one."""
    path = Path(model)
    if not path.exists():
        if not HUB_NAME.fullmatch(model):
            return _described(model), None
        path = download(model, weights)
    config = path / "config.json" if path.is_dir() else path
    return parse_config(
        read_config(config), str(config)
    ), config.parent if config.name == "config.json" else None


def _described(model: str) -> Config:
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
    config = parse_config(settings, model)
    for key in config.ignored:  # in a file it may be meant for another tool, but here it is a mistake
        hint = (
            suggest(key, Config.__struct_fields__) if key not in Config.__struct_fields__ else "leave it out"
        )
        raise NpusimError(f"{model}: {config.model_type} models do not read {key!r}; {hint}")
    return config
