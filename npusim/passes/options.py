"""What the user asks of lowering."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from npusim.errors import NpusimError
from npusim.ir import I8, I16, DType, Graph
from npusim.ops.matmul import run_time_encoding

if TYPE_CHECKING:
    from npusim.passes.plugins import Plugin


RANGE_METHODS = {"mse": (0.0, 1e-4), "minmax": (0.0, 0.0), "percentile": (1e-4, 1e-4)}
"""The least and the greatest share of a tensor's values that a range may leave out, at either end. Between them
it has the least squared error. The first method is the default."""


class Static(NamedTuple):
    """How activations are quantised ahead of time."""

    codes: DType
    method: str

    def __str__(self) -> str:
        return f"int{self.codes.bits}:static:{self.method}"

    @property
    def symmetric(self) -> bool:
        """16-bit codes have no zero point, as in TFLite and TOSA."""
        return self.codes is I16

    @property
    def outliers(self) -> tuple[float, float]:
        return RANGE_METHODS[self.method]


_STATIC = {str(each): each for each in (Static(codes, name) for codes in (I8, I16) for name in RANGE_METHODS)}


class Samples(Protocol):
    """Inputs on which a graph can be run. Passes have no kernels of their own."""

    def count(self, graph: Graph) -> int: ...

    def run(self, graph: Graph) -> Iterable[Mapping[str, Any]]: ...


@dataclass(frozen=True)
class Options:
    weights: str | Mapping[str, str] | None = None
    """A scheme such as `int4:g128`, or schemes by layer pattern, where `*` is the default."""
    activations: str | None = None
    """An encoding such as `int8` or `fp8` quantises the inputs of quantised layers at run time. `int8:static` and
    `int16:static` make the whole network integer, and may end in a range method."""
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
    calibration: Samples | None = None
    """Where static activations get their ranges."""
    expert_skew: float | None = None
    """The exponent of Zipf's law that timing assumes for the popularity of experts."""

    def __post_init__(self) -> None:
        for name in ("passes", "disable", "plugins"):
            if isinstance(single := getattr(self, name), str | Path):
                object.__setattr__(self, name, (single,))
        if self.static is None and self.calibration is not None:
            raise NpusimError("--calibration is for static activations; add --activations int8:static")

    @property
    def static(self) -> Static | None:
        text = str(self.activations or "int8").strip().lower()
        found = _STATIC.get(text) or _STATIC.get(f"{text}:{next(iter(RANGE_METHODS))}")
        if found is None and run_time_encoding(text) is None:
            raise NpusimError(
                f"'{self.activations}' is not a format for activations: write int8, int4, fp8, mxfp8, "
                "mxfp4, int8:static or int16:static, "
                f"and after static any of {', '.join(f':{name}' for name in RANGE_METHODS)}"
            )
        return found
