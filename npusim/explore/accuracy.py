"""A network in several integer formats: how close each stays to float, how fast it is, and where it loses."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import msgspec
import numpy as np

from npusim.errors import NpusimError
from npusim.ir import Array, Graph, require
from npusim.passes import Context, Options
from npusim.passes.integer.losses import loss_graph
from npusim.passes.integer.static import Quantiser
from npusim.program import Program, compile, samples_of
from npusim.runtime.samples import SampleData, SampleSet

USUAL_ACTIVATIONS = ("int8:static", "int16:static")


class Agreement(msgspec.Struct, frozen=True, kw_only=True):
    """One output against the float network's, over all samples."""

    error: float
    """The root mean square of the difference, over that of the float values."""
    cosine: float
    """The mean over the samples."""
    same_top: float | None
    """How often the greatest entry of the last axis is the same one, for outputs of two or three axes."""


class LayerLoss(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    op: str
    error: float
    """What the layer loses alone: through its input's codes, its weights and its result's codes."""


class NetworkRow(msgspec.Struct, frozen=True, kw_only=True):
    weights: str
    activations: str
    weight_bytes: int
    cycles: int
    seconds: float
    outputs: dict[str, Agreement]
    layers: list[LayerLoss]
    """Of a static network, greatest first."""


class NetworkComparison(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    target: str
    samples: int
    held_out: bool
    """Whether the samples are others than those that gave the ranges."""
    rows: list[NetworkRow]
    refused: dict[str, str]
    """Why the target does not run each of the other formats."""

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain


def compare(
    graph: Graph,
    *,
    calibration: SampleData | SampleSet | None = None,
    samples: SampleData | SampleSet | None = None,
    formats: Sequence[str] = ("int8",),
    activations: Sequence[str | None] = USUAL_ACTIVATIONS,
    weights: Mapping[str, str] | None = None,
    threads: int | None = None,
    **options: Any,
) -> NetworkComparison:
    """Runs a network in each of the weight `formats` with each of the `activations`, beside its float self.

    Quality is measured on `samples`, or else on the `calibration`. `weights` sets layers apart by pattern, and
    the other options are those of `npusim.compile`.
    """
    ranges = samples_of(calibration)
    measured = samples_of(samples) or ranges
    if measured is None:
        raise NpusimError("a network is compared on samples of its inputs; give --calibration FILE.npz")
    feeds = measured.inputs(graph)
    source = compile(graph, plugin=options.get("plugin", ()))
    wanted = [source.run(each, threads).outputs for each in feeds]

    rows, refused, target = [], {}, ""
    for format, codes in product(formats, activations):
        chosen: dict[str, Any] = {"weights": {"*": format, **(weights or {})}, "activations": codes}
        static = Options(activations=codes).static
        require(ranges or not static, f"{codes} takes its ranges from samples; give --calibration FILE.npz")
        try:
            program = compile(graph, **chosen, calibration=ranges if static else None, **options)
            report = program.estimate()
        except NpusimError as error:
            if len(formats) * len(activations) == 1:
                raise
            refused[f"{format} with {codes or 'float'}"] = str(error)
            continue
        actual, target = [program.run(each, threads).outputs for each in feeds], report.target
        row = NetworkRow(
            weights=format,
            activations=codes or "float",
            weight_bytes=report.weight_bytes,
            cycles=report.cycles,
            seconds=report.seconds,
            outputs={
                name: _agreement(*([x[name] for x in side] for side in (actual, wanted)))
                for name in wanted[0]
            },
            layers=_losses(graph, program, Options(**chosen, calibration=ranges), measured) if static else [],
        )
        rows.append(row)
    require(rows, next(iter(refused.values()), "there is no format to compare"))
    return NetworkComparison(
        target=target, samples=len(feeds), held_out=measured is not ranges, rows=rows, refused=refused
    )


def _agreement(actual: Iterable[Array], wanted: Iterable[Array]) -> Agreement:
    x, y = (np.array(list(side), np.float64) for side in (actual, wanted))
    same = float(np.mean(x.argmax(-1) == y.argmax(-1))) if y.ndim in (3, 4) and y.shape[-1] > 1 else None
    x, y = (np.where(np.isfinite(y), side, 0).reshape(len(y), -1) for side in (x, y))
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    cosines = np.divide((x * y).sum(axis=1), lengths, out=(x == y).all(axis=1) * 1.0, where=lengths > 0)
    error = float(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1))
    return Agreement(error=error, cosine=float(cosines.mean()), same_top=same)


def _losses(graph: Graph, program: Program, options: Options, samples: SampleSet) -> list[LayerLoss]:
    floats = compile(graph, passes=["simplify", "qdq", "recognise"]).graph
    probe, layers = loss_graph(Quantiser(floats, Context(program.target, options)))
    sums = np.sum(
        [np.concatenate(list(outputs.values()), dtype=float) for outputs in samples.run(probe)], axis=0
    )
    found = [
        LayerLoss(name=op.name, op=op.kind, error=float(np.sqrt(lost / size)))
        for op, (lost, size) in zip(layers, sums.reshape(-1, 2))
        if 0 < size < np.inf  # scores that hold a mask have no size to speak of
    ]
    return sorted(found, key=lambda layer: -layer.error)
