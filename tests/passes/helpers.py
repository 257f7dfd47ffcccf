"""Small graphs, and what becomes of them."""

import numpy as np

import npusim
from npusim.ir import Builder, DType, Source, TensorType, verify_graph
from npusim.ir.traits import is_view
from npusim.ops import evaluate
from npusim.ops.samples import sample_inputs


def graph_of(build, **shapes):
    """The graph of `build(b, *inputs)`. An input is a shape, or a shape and a dtype. Outputs are y, y1, ..."""
    b = Builder()
    specs = {name: spec if spec and isinstance(spec[0], tuple) else (spec,) for name, spec in shapes.items()}
    results = build(b, *(b.input(name, *spec) for name, spec in specs.items()))
    results = results if isinstance(results, tuple) else (results,)
    return b.build({f"y{index or ''}": result for index, result in enumerate(results)})


def weights(b, *shape, name="w", dtype=np.float32):
    random = np.random.default_rng([*shape, *name.encode()])
    return b.constant((random.standard_normal(shape) / np.sqrt(shape[-1])).astype(dtype), name)


def unreadable(b, shape, dtype):
    def fetch(box):
        raise AssertionError("the weights were read")

    return b.constant(Source(TensorType(shape, DType(dtype)), fetch))


def compiled(graph, *target, **options):
    """A program whose graph is well formed and has the source's interface."""
    program = npusim.compile(graph, *target, **options)
    verify_graph(program.graph)
    for ours, theirs in ((program.graph.inputs, graph.inputs), (program.graph.outputs, graph.outputs)):
        assert {k: v.type for k, v in ours.items()} == {k: v.type for k, v in theirs.items()}
    return program


def labels(program):
    """The ops that compute."""
    return [op.label for op in program.graph.ops if not is_view(op)]


def misses(program, rule):
    """The reasons for which a rule did not fire."""
    stats = program.lowered.stats.values()
    return " ".join(why for each in stats for (name, _), why in each.missed.items() if name == rule)


def assert_close(source, lowered, tolerance=1e-6, inputs=None, extents=None):
    """Both graphs agree in the float64 reference, relative to the largest value."""
    inputs = inputs or sample_inputs(source, extents=extents)
    expected, got = (evaluate(graph, inputs, extents) for graph in (source, lowered))
    for name, values in expected.items():
        np.testing.assert_allclose(got[name], values, rtol=0, atol=tolerance * np.abs(values).max())


def run(program, **inputs):
    typed = {name: np.asarray(x, program.graph.inputs[name].dtype.numpy) for name, x in inputs.items()}
    return program.run(typed).outputs["y"]
