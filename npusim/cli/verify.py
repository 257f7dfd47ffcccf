"""`npusim verify`: is this lowering right, and if not, what broke it?"""

import sys
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from npusim.cli.console import console, print_json
from npusim.cli.options import Html, Inputs, Json, Model, ModelOptions, Texts, Threads, with_model_options
from npusim.cli.pairs import pairs
from npusim.cli.timing import TimingOptions
from npusim.errors import NpusimError
from npusim.files import check_unnamed, reserve, spell_name, write_text

if TYPE_CHECKING:
    from npusim.ir import Graph
    from npusim.verify import Reduced

_REDUCED = "written by npusim verify --reduce"


@with_model_options()
def verify(
    model: Model,
    others: Annotated[
        Texts,
        Argument(
            metavar="[LOWERED]", help="Someone else's lowering of MODEL, in any format.", show_default=False
        ),
    ] = None,
    *,
    inputs: Inputs = None,
    dump: Annotated[
        Texts, Option(metavar="FILES", help="Check a board's tensors: .npz, .npy or raw files, or a folder.")
    ] = None,
    allow: Annotated[
        Texts,
        Option(
            metavar="OP=ERROR", help="Allow a kind of op, or a node, an error such as 1e-4, 0.5% or 2codes."
        ),
    ] = None,
    scale: Annotated[
        Texts,
        Option(metavar="NAME=SCALE,ZERO", help="What the codes of LOWERED's input or output stand for."),
    ] = None,
    reduce: Annotated[
        Path | None, Option(metavar="FILE.mlir", help="On a fault, write the smallest program that shows it.")
    ] = None,
    extent: Annotated[
        Texts, Option(metavar="NAME=N", help="The valid entries of an extent. Default: a few.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of the inputs that are not given.")] = 0,
    threads: Threads = None,
    html: Html = None,
    json: Json = False,
    options: ModelOptions,
) -> None:
    """Check each pass and kernel, that a second model computes the same as the first, or a board's dump."""
    from npusim.cli.arrays import read_dump, read_inputs, read_scales
    from npusim.report.terminal import plain
    from npusim.report.verdicts import print_verdict
    from npusim.verify import Check

    files, lowered = ([*dump, *(others or ())], None) if dump else (None, others and others[0])
    if not dump and others and others[1:]:
        raise NpusimError(f"verify takes one or two models, but {others[1]} is a third")
    if dump and reduce:
        raise NpusimError("a dump names its op, and has no program to reduce; leave out --reduce")
    reserve(html, reduce)
    if reduce:
        _reserve_beside(reduce, second=bool(lowered))
    given = read_inputs(inputs)
    source = options.load(model, given)
    second = _load_lowered(lowered, source, options) if lowered else None
    arguments: dict[str, Any] = options.arguments() | {
        "plugin": [options.plugins],
        "extents": TimingOptions(extent).extents(),
        "allow": dict(pairs(allow, "--allow", "sigmoid=1e-4 or conv1=2codes")),
        "scales": read_scales(scale),
        "dump": files and read_dump(files),
    }
    with console(stderr=True).status("Checking") if sys.stderr.isatty() else nullcontext() as status:
        if status:
            arguments["progress"] = lambda doing: status.update(plain(f"Checking {doing}"))
        check = Check(source, second, inputs=given, seed=seed, threads=threads, **arguments)
    if reduce and (reduced := check.reduced()):
        with options.plugins.scope():
            check.verdict.reduced = _write(reduced, reduce)
    if html:
        from npusim.report.pages.verify import verify_page

        named = {"Model": [model], "Lowering": [lowered] if lowered else [], "Dump": files or []}
        asked = {"input": inputs, "allow": allow, "scale": scale, "seed": seed or None}
        write_text(html, verify_page(check.verdict, Path(model).name, named | _about(source, options, asked)))
    if json:
        print_json(check.verdict.to_dict())
    else:
        print_verdict(check.verdict, console())
    if not check.verdict.ok:
        raise Exit(1)


def _about(source: "Graph", options: ModelOptions, asked: dict[str, Any]) -> dict[str, list[str]]:
    from npusim.report import about
    from npusim.spelling import as_options
    from npusim.target import load_target
    from npusim.target.evidence import summary

    given = {field.name: getattr(options, field.name) for field in fields(options)}
    passes = options.passes and [options.passes]
    return {
        "Options": about.options(as_options(given | {"target": None, "passes": passes} | asked)),
        "Inputs": about.shapes({name: str(x.type) for name, x in source.inputs.items()}),
        "Accuracy of cycles": [summary(load_target(options.target, options.arguments()["set"]))],
    }


def _load_lowered(model: str, source: "Graph", options: ModelOptions) -> "Graph":
    """It may state its shapes, share the source's names for open sizes, or only those of its inputs."""
    shapes = [f"{name}={'x'.join(map(str, x.type.capacity))}" for name, x in source.inputs.items() if x.rank]
    # A deployed model may take its channels last.
    last = [
        f"{name}={'x'.join(str(x.type.capacity[axis]) for axis in (0, *range(2, x.rank), 1))}"
        for name, x in source.inputs.items()
        if x.rank > 2
    ]
    for each in (None, shapes, last):
        with suppress(NpusimError):
            return replace(options, shape=each).load(model)
    return options.load(model)


def _reserve_beside(path: Path, second: bool) -> None:
    """The files that --reduce writes beside the one that the user names."""
    from npusim.ir.text.weights import weights_path

    def is_ours(file: Path) -> bool:
        """The mark begins a text, and ends an archive."""
        with file.open("rb") as data:
            head = data.read(64)
            data.seek(max(file.stat().st_size - 64, 0))
            return _REDUCED.encode() in head + data.read()

    texts, inputs = [path.with_suffix(".lowered.mlir")] * second, path.with_suffix(".npz")
    for each in (*texts, inputs):
        check_unnamed(each, is_ours, "a part of a reduced program")
    reserve(*texts, inputs, *map(weights_path, (path, *texts)))


def _write(reduced: "Reduced", path: Path) -> list[str]:
    from npusim.cli.arrays import plain_arrays, write_arrays
    from npusim.ir.text import save

    written = [path]
    save(reduced.graph, path, _REDUCED)
    if reduced.lowered:
        written.append(path.with_suffix(".lowered.mlir"))
        save(reduced.lowered, written[-1], _REDUCED)
    if reduced.inputs:
        written.append(path.with_suffix(".npz"))
        write_arrays(written[-1], plain_arrays(reduced.inputs), _REDUCED)
    return list(map(spell_name, written))
