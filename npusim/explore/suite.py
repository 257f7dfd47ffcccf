"""The models of a sweep. Where there are several, `model` is one more key of each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from npusim.errors import NpusimError
from npusim.explore.setup import LOAD_OPTIONS, Setup
from npusim.explore.space import MODEL, SHAPE, TOKEN_KEYS, Axes, Design, is_target_key, read_axes
from npusim.frontends import model_kind
from npusim.ir import Graph, require

Model = str | Path | Graph
Models = Model | Sequence[Model] | Mapping[Any, Mapping[str, Any]]
"""One or several. A mapping gives each its own values of keys such as `weights`."""


def label(model: Model, place: int = 0) -> str:
    """What rows and goals call a model: the name of its file, or its short name."""
    return f"graph{place}" if isinstance(model, Graph) else Path(model).name


@dataclass(frozen=True, eq=False)
class Suite:
    setups: Mapping[str, Setup]

    @classmethod
    def of(cls, models: Models, axes: Axes, options: Mapping[str, Any]) -> "Suite":
        listed = [models] if isinstance(models, str | PathLike | Graph) else list(models)
        labels = [label(model, place) for place, model in enumerate(listed)]
        require(listed and len(set(labels)) == len(labels), "a sweep needs models whose names differ")
        decoders = [not isinstance(model, Graph) and model_kind(model) == "checkpoint" for model in listed]
        setups = {}
        for name, model, decoder in zip(labels, listed, decoders):
            own = _own_values(name, models[model] if isinstance(models, Mapping) else {})
            # Among both kinds of model, each takes only the keys and options that it has a use for.
            keys = [key for key in (*axes, *options) if len(set(decoders)) == 1 or _serves(key, decoder)]
            shared = {key: value for key, value in options.items() if key in keys}
            setups[name] = Setup.of(model, {key: axes[key] for key in axes if key in keys}, shared, own)
        return cls(setups)

    def __getitem__(self, design: Design) -> Setup:
        return self.setups[design[MODEL]] if MODEL in design else next(iter(self.setups.values()))

    @property
    def checkpoint(self) -> bool:
        """Whether any model is one."""
        return any(setup.checkpoint for setup in self.setups.values())

    def rows_of(self, design: Design) -> list[Design]:
        return [{MODEL: name, **design} for name in self.setups] if len(self.setups) > 1 else [design]

    def identity(self, design: Design) -> str:
        return self[design].identity(design)


def _serves(key: str, decoder: bool) -> bool:
    for_graphs = key.startswith(SHAPE) or key in (*LOAD_OPTIONS, "shapes")
    return not (for_graphs if decoder else key in TOKEN_KEYS)


def _own_values(name: str, given: Mapping[str, Any]) -> Design:
    for key in given:
        if is_target_key(key) or key == "target":
            raise NpusimError(f"{name} cannot have a '{key}' of its own: all models run on the same chip")
    return (
        {key: values[0] for key, values in read_axes({k: [v] for k, v in given.items()}).items()}
        if given
        else {}
    )
