"""`npusim run`: values and cycles."""

from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from npusim.cli.console import console, progress_bar
from npusim.cli.options import Inputs, Model, ModelOptions, Threads, with_model_options
from npusim.cli.timing import TimingOptions, exit_on
from npusim.errors import HazardError, NpusimError
from npusim.files import reserve

if TYPE_CHECKING:
    from npusim.ir import Array


@with_model_options()
def run(
    model: Model,
    *,
    inputs: Inputs = None,
    output: Annotated[Path | None, Option(metavar="FILE.npz", help="Write the outputs.")] = None,
    expect: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Exit with 1 unless the outputs match these.")
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="X", help="For --expect: the relative difference of each element.")
    ] = 1e-4,
    codes: Annotated[
        int,
        Option(min=0, metavar="N", help="For --expect: the codes by which a quantised output may differ."),
    ] = 0,
    dump: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Write the inputs, and the result of every op.")
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Run the timed tile program, and exit with 1 on a hazard.")
    ] = False,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of the inputs that are not given.")] = 0,
    threads: Threads = None,
    options: ModelOptions,
    timing: TimingOptions,
) -> None:
    """Compute a model's outputs, and report its cycles on a target."""
    from npusim.arrays import read_arrays
    from npusim.cli.arrays import plain_arrays, read_inputs, write_arrays
    from npusim.cli.golden import mismatches, steps_of
    from npusim.ops.samples import sample_inputs

    reserve(output, dump)
    timing.reserve()
    given, extents = read_inputs(inputs), timing.extents()
    golden = read_arrays(expect) if expect else None
    if golden is not None and not golden:
        raise NpusimError(f"{expect} holds no arrays, so there is nothing to check")
    graph = options.load(model, given)
    program = timing.compile(graph, options)
    complete = given.keys() >= program.graph.inputs.keys()
    seeded = {} if complete else sample_inputs(program.graph, seed, extents)
    try:
        with progress_bar("Running strictly" if strict else "Preparing kernels and weights") as progress:
            if not strict:
                program.executable.prepare(threads, progress)
            # Before the run, which updates states in place.
            dumped = (
                plain_arrays(program.dump(deepcopy({**seeded, **given}), threads, extents)) if dump else {}
            )
            outputs = plain_arrays(program.run({**seeded, **given}, threads, strict, extents).outputs)
    except HazardError as hazard:
        return exit_on([str(hazard)])
    failures = mismatches(outputs, golden, tolerance, steps_of(program.graph, codes)) if golden else []
    failures += timing.show(program, model, graph, options)
    if not timing.json:
        _print_outputs(outputs)
    if output:
        write_arrays(output, outputs)
    if dump:
        write_arrays(dump, dumped)
    exit_on(failures)


def _print_outputs(outputs: "dict[str, Array]") -> None:
    import numpy as np

    from npusim.ir import TensorType
    from npusim.report.terminal import print_notes

    def summary(name: str, array: "Array") -> str:
        first = ", ".join(f"{float(value):.6g}" for value in array.flat[:4]) + (
            ", ..." if array.size > 4 else ""
        )
        finite = np.isfinite(array).sum()
        warning = f"  ({array.size - finite:,} are inf or NaN)" if finite < array.size else ""
        return f"{name}  {TensorType.of(array)}  {first}{warning}"

    print_notes("Outputs", [summary(name, array) for name, array in outputs.items()], console())
