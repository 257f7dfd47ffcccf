"""What the user asks of lowering."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npusim.passes.plugins import Plugin


@dataclass(frozen=True)
class Options:
    weights: str | Mapping[str, str] | None = None
    """A scheme such as `int4:g128`, or schemes by layer pattern, where `*` is the default."""
    activations: str | None = None
    """`int8` quantises the inputs of quantised matmuls at run time."""
    amp: str | None = None
    """`fp16` or `bf16`, then optionally `:O1`, `:O2` or `:OD`."""
    amp_lists: str | Path | Mapping[str, Any] | None = None
    """A TOML file, or its content, that moves kinds of op or single nodes between the lists."""
    passes: Sequence[str] | None = None
    """The passes to run, in order. None is the whole pipeline, and an empty list changes nothing."""
    disable: Sequence[str] = ()
    """Rules or passes to leave out."""
    plugins: "Sequence[str | Path | Plugin]" = ()
    no_host: bool = False
    """Refuse ops that would run on the host."""
    kv_cache: str | None = None
    """What a checkpoint keeps its keys and values in."""

    def __post_init__(self) -> None:
        for name in ("passes", "disable", "plugins"):
            if isinstance(single := getattr(self, name), str | Path):
                object.__setattr__(self, name, (single,))
