"""What all designs of a sweep share, in a form that can be sent to a worker."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b, file_digest
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
import numpy as np

from npusim.errors import NpusimError
from npusim.explore.space import LAYER, MODEL, SHAPE, TOKEN_KEYS, Axes, Design, is_target_key
from npusim.files import note_input
from npusim.frontends import model_kind, parse_sizes
from npusim.frontends.checkpoint import open_checkpoint
from npusim.ir import Graph
from npusim.ir.text import to_text
from npusim.passes import Options
from npusim.spelling import spelled
from npusim.target import Target, load_target

LOAD_OPTIONS = ("constants", "fuse_functions", "states", "inputs", "outputs")


def digest(data: Any) -> str:
    """A short hash. Its leading letter keeps spreadsheets from taking it for a number."""
    encoded = msgspec.json.encode(data, enc_hook=_plain, order="sorted")
    return "h" + blake2b(encoded, digest_size=6).hexdigest()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


@dataclass(frozen=True)
class Setup:
    model: str
    """A path or a name; or IR text, which carries no large weights, if the model was a graph."""
    inline: bool = field(compare=False)
    checkpoint: bool = field(compare=False)
    targets: Mapping[str, Target] = field(compare=False)
    """By the value of the key `target`, or under the empty name when that is not swept."""
    options: Mapping[str, Any] = field(compare=False)
    values: Design = field(compare=False)
    """The model's own values of some keys, which come before a design's."""
    settings: Mapping[str, Any] = field(compare=False)
    """The keys that are replaced in every target."""
    fingerprint: str
    """A hash of npusim, the model and the options."""
    nonce: str = field(default_factory=lambda: uuid4().hex)
    """Keeps a worker's caches apart from those of its earlier sweeps."""

    @classmethod
    def of(cls, model: str | Path | Graph, axes: Axes, options: Mapping[str, Any], values: Design) -> "Setup":
        inline = isinstance(model, Graph)
        name = to_text(model) if isinstance(model, Graph) else str(model)
        checkpoint = not inline and model_kind(name) == "checkpoint"
        if not inline and Path(name).exists():
            name = str(Path(name).absolute())  # a worker may stand in another folder

        fixed = {key: value for key, value in options.items() if _is_given(key, value)}
        target, settings = fixed.pop("target", "generic"), fixed.pop("set", None)
        bases = (
            {spelled(name): spelled(name) for name in axes["target"]} if "target" in axes else {"": target}
        )
        targets = {label: load_target(base, settings) for label, base in bases.items()}
        fixed["plugin"] = Options(plugins=fixed.get("plugin", ())).plugins
        _check_keys(
            [*axes, *values, *fixed, *(SHAPE + name for name in fixed.get("shapes", ()))], checkpoint, inline
        )
        return cls(
            name,
            inline,
            checkpoint,
            targets,
            fixed,
            values,
            settings or {},
            _fingerprint(name, inline, checkpoint, fixed),
        )

    def check_unchanged(self) -> None:
        if _fingerprint(self.model, self.inline, self.checkpoint, self.options) != self.fingerprint:
            raise NpusimError(
                "a worker has another npusim, model or plugin; give every machine the same files"
            )

    def identity(self, design: Design) -> str:
        """A hash of all that decides a design's figures."""
        values = {key: spelled(value) for key, value in (design | self.values).items()}
        return digest([self.fingerprint, self._base(design), values])

    def target(self, design: Design) -> Target:
        return load_target(self._base(design), {k: v for k, v in design.items() if is_target_key(k)})

    def arguments(self, design: Design) -> dict[str, Any]:
        """The fixed options, with a design's own values in their place."""
        arguments = dict(self.options)
        # A layer's format comes last, so that it is not taken for one that the user set apart.
        for key, value in sorted((design | self.values).items(), key=lambda item: item[0].startswith(LAYER)):
            if key == MODEL or (key.startswith(SHAPE) if self.checkpoint else key in TOKEN_KEYS):
                continue  # for another model of the sweep
            if key.startswith(LAYER):
                others = arguments.get("weights") or {}
                others = others if isinstance(others, Mapping) else {"*": others}
                arguments["weights"] = {**others, key.removeprefix(LAYER): value}
            elif key.startswith(SHAPE):
                sizes = {key.removeprefix(SHAPE): parse_sizes(spelled(value))}
                arguments["shapes"] = {**arguments.get("shapes", {}), **sizes}
            elif key == "weights" and isinstance(arguments.get(key), Mapping):
                layers = {**arguments[key], "*": value}  # layers that are set apart stay so
                arguments[key] = {pattern: scheme for pattern, scheme in layers.items() if scheme} or None
            elif key != "target" and not is_target_key(key):
                arguments[key] = value
        return arguments

    def _base(self, design: Design) -> Target:
        return self.targets[spelled(design.get("target", ""))]


def _is_given(key: str, value: object) -> bool:
    """An empty option counts as none, except that no passes differ from the usual ones."""
    empty = isinstance(value, Sized) and not len(value) and key != "passes"
    return not (empty or value is None or value is False)


def _check_keys(keys: list[str], checkpoint: bool, inline: bool) -> None:
    for key in keys:
        if key in ("pins", "tiles"):
            raise NpusimError(f"{key}: a sweep schedules each design anew; leave that option out")
        if key in TOKEN_KEYS and not checkpoint:
            raise NpusimError(f"{key} is for checkpoints; set the sizes of this model as shape.NAME")
        if key in LOAD_OPTIONS and (checkpoint or inline):
            raise NpusimError(f"{key} is for ONNX or TFLite files; leave it out")
        if key.startswith(SHAPE) and checkpoint:
            raise NpusimError(f"{key}: a checkpoint's sizes are prompt_tokens, new_tokens and batch")
        if key.startswith(SHAPE) and inline:
            raise NpusimError(f"{key}: a graph has its shapes already; give the path of the model")


def _fingerprint(model: str, inline: bool, checkpoint: bool, options: Mapping[str, Any]) -> str:
    """Files count by what they hold, so a sweep resumes after a move, and does not after an edit."""
    if checkpoint:
        model = repr(open_checkpoint(model, weights=False).config)
    files = {
        "model": model if inline or checkpoint or model_kind(model) == "network" else _content(model),
        "amp_lists": _content(options.get("amp_lists")),
        "plugin": list(map(_content, options["plugin"])),
    }
    return digest([_code(), {**options, **files}])


def _content(path: Any) -> Any:
    if not isinstance(path, str | Path):
        return path
    note_input(path)
    try:
        with open(path, "rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise NpusimError(f"cannot read {path}: {error.strerror}") from None


@cache
def _code() -> str:
    """Any change to npusim may change cycles, whether or not the version says so."""
    files = Path(__file__).parents[1].rglob("*.py")
    return digest(sorted(digest(path.read_text(encoding="utf-8")) for path in files))
