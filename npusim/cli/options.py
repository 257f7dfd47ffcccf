"""The options that every command on a model shares."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from npusim.cli.pairs import pairs

if TYPE_CHECKING:
    from npusim.ir import Array, Graph
    from npusim.passes import Plugin
    from npusim.program import Program

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An .onnx, .tflite, .mlir or SCALE-Sim .csv file, or a checkpoint's folder or name.",
        show_default=False,
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Html = Annotated[Path | None, Option(metavar="PAGE.html", help="Also write a self-contained page.")]
Threads = Annotated[
    int | None, Option(min=1, metavar="N", help="Host threads. Default: all available cores.")
]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input", metavar="NAME=FILE.npy", help="An input, or FILE.npz with several. The rest are seeded."
    ),
]
Texts = list[str] | None


@dataclass(frozen=True)
class ModelOptions:
    target: Annotated[
        str, Option(metavar="NAME|FILE", help="A shipped target, a target file or a SCALE-Sim .cfg.")
    ] = "generic"
    set: Annotated[Texts, Option(metavar="KEY=VALUE", help="Replace a key of the target.")] = None
    weights: Annotated[
        Texts,
        Option(
            metavar="[PATTERN=]SCHEME", help="Quantise weights, as in int4:g128, or only matching layers."
        ),
    ] = None
    activations: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="int8, int4, fp8, mxfp8 or mxfp4 at run time, or an integer network: int8:static or int16:static.",
        ),
    ] = None
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE.npz", help="Sample inputs, from which static activations take ranges."),
    ] = None
    amp: Annotated[
        str | None, Option(metavar="fp16|bf16[:LEVEL]", help="Mixed precision, at O1, O2 or OD.")
    ] = None
    amp_lists: Annotated[
        Path | None, Option(metavar="FILE", help="Move ops or nodes between the mixed-precision lists.")
    ] = None
    kv_cache: Annotated[
        str | None,
        Option(
            metavar="TYPE",
            help="A checkpoint's KV cache: fp32, fp16, bf16, int8, fp8 or int4. Default: what it computes in.",
        ),
    ] = None
    expert_skew: Annotated[
        float | None,
        Option(
            metavar="S", help="Time experts as if the r-th were chosen in proportion to r^-S. Default: 0."
        ),
    ] = None
    shape: Annotated[
        Texts,
        Option(metavar="NAME=SIZES", help="Bind an input (ids=1x128) or a dimension (sequence_length=128)."),
    ] = None
    constant: Annotated[
        Texts,
        Option(metavar="NAME=VALUE", help="Fix an ONNX or TFLite input at a JSON value or an .npy file."),
    ] = None
    cut_input: Annotated[
        Texts, Option(metavar="TENSOR", help="Cut an ONNX or TFLite model: make this tensor an input.")
    ] = None
    cut_output: Annotated[
        Texts, Option(metavar="TENSOR", help="Cut an ONNX or TFLite model: end it at this tensor.")
    ] = None
    fuse_functions: Annotated[
        bool, Option("--fuse-functions", help="Keep each of an ONNX model's local functions as one fused op.")
    ] = False
    states: Annotated[
        bool, Option("--states", help="Make a TFLite or TOSA model's variables inputs and outputs.")
    ] = False
    passes: Annotated[
        str | None, Option(metavar="A,B|none", help="The passes to run. `none` takes the model as written.")
    ] = None
    disable: Annotated[Texts, Option(metavar="RULE", help="Switch off a rewrite rule.")] = None
    plugin: Annotated[
        list[Path] | None, Option(metavar="FILE.py", help="Add the passes, rules and ops of a Python file.")
    ] = None
    no_host: Annotated[
        bool, Option("--no-host", help="Refuse ops that the target would leave to the host.")
    ] = False

    def shapes(self) -> dict[str, int | tuple[int, ...]]:
        from npusim.frontends import parse_sizes

        bound = pairs(self.shape, "--shape", "input_ids=1x128 or sequence_length=128")
        return {name: parse_sizes(text) for name, text in bound}

    @cached_property
    def plugins(self) -> "Plugin":
        from npusim.passes import load_plugins

        return load_plugins(self.plugin or ())

    def arguments(self) -> dict[str, Any]:
        """The same options as keyword arguments of `npusim.compile`."""
        from npusim.program import samples_of
        from npusim.target import parse_settings

        rules = [text.rpartition("=") for text in self.weights or ()]
        names = None if self.passes is None else self.passes.replace(",", " ").split()
        return {
            "target": self.target,
            "set": parse_settings(self.set or ()),
            "weights": {pattern or "*": scheme for pattern, _, scheme in rules} or None,
            "activations": self.activations,
            "amp": self.amp,
            "amp_lists": self.amp_lists,
            "kv_cache": self.kv_cache,
            "expert_skew": self.expert_skew,
            "passes": [] if names == ["none"] else names,
            "disable": tuple(self.disable or ()),
            "plugin": tuple(self.plugin or ()),
            "no_host": self.no_host,
            **({"calibration": samples_of(self.calibration)} if self.calibration else {}),
        }

    def load(self, model: str, inputs: "Mapping[str, Array] | None" = None) -> "Graph":
        """Inputs that are given bind the shapes that a model leaves open."""
        from npusim.cli.arrays import read_constants
        from npusim.frontends import load, model_kind

        shapes: dict[str, int | tuple[int, ...]] = {}
        if inputs and model_kind(model) in ("onnx", "tflite", "tosa", "pytorch") and not self.states:
            shapes = {name: array.shape for name, array in inputs.items()}
        constants = read_constants(self.constant)
        with self.plugins.scope():
            return load(
                model,
                shapes | self.shapes(),
                constants=constants,
                fuse_functions=self.fuse_functions,
                states=self.states,
                inputs=self.cut_input or (),
                outputs=self.cut_output or (),
            )

    def compile(self, graph: "Graph", **more: Any) -> "Program":
        from npusim.program import compile

        return compile(graph, **{**self.arguments(), "plugin": [self.plugins], **more})


def with_model_options(
    *, without: Iterable[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Spreads each parameter that is a dataclass, such as `ModelOptions`, into options that Typer sees."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters.values()
        groups = {
            group.name: [
                p for p in inspect.signature(group.annotation).parameters.values() if p.name not in without
            ]
            for group in own
            if isinstance(group.annotation, type) and is_dataclass(group.annotation)
        }

        @wraps(command)
        def spread(**given: Any) -> None:
            for name, members in groups.items():
                given[name] = command.__annotations__[name](**{p.name: given.pop(p.name) for p in members})
            command(**given)

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for each in own for p in groups.get(each.name, [each])]
        spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        spread.__annotations__ = {p.name: p.annotation for p in parameters}
        return spread

    return decorate
