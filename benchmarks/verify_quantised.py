"""How `verify` does on static quantisation: false alarms, planted faults, and time.

python -m benchmarks.verify_quantised alarms [COUNT]
python -m benchmarks.verify_quantised mutations [COUNT [SEED]]
python -m benchmarks.verify_quantised networks MODEL.onnx...    weights that are absent are drawn
"""

import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import count, cycle
from pathlib import Path

import numpy as np
import onnx

import npusim
from benchmarks import quantised
from benchmarks.quantised import SCHEMES, Feeds, drawn_model, error, outputs, samples_for, small_cnn
from npusim.ir import Builder, Graph, Op, Value, inline
from npusim.verify import Verdict, verify
from npusim.verify.graphs import Flat

OWN = [
    {"weights": "int8", "activations": "int8:static"},
    {"weights": "int8", "activations": "int8:static", "set": {"types.requantise": "double"}},
    {"weights": "int4", "activations": "int8:static"},
    {"weights": "int8", "activations": "int16:static"},
]
BROKEN = 0.2  # a model that is this far off before any mutation tells nothing


def lost_activations(model: onnx.ModelProto, theirs: onnx.ModelProto) -> Iterator[str]:
    """The `Relu` and `Clip` nodes that ONNX Runtime's operator form leaves out although the codes that take their
    place reach past their limits. It does so where their input has another reader, or comes from a view."""
    kept, made = {x.name for x in theirs.graph.node}, {name for x in theirs.graph.node for name in x.output}
    constants = {
        x.name: onnx.numpy_helper.to_array(x) for each in (model, theirs) for x in each.graph.initializer
    }
    before = {x.output[0]: x.input[0] for x in model.graph.node}
    for node in model.graph.node:
        name = node.input[0]
        if node.op_type in ("Relu", "Clip") and node.name not in kept and f"{name}_quantized" in made:
            while (zero := constants.get(f"{name}_zero_point")) is None:
                name = before[name]
            codes, limit = np.iinfo(zero.dtype), constants[node.input[2]] if node.input[2:] else np.inf
            if zero > codes.min or (codes.max - 1 - int(zero)) * constants[f"{name}_scale"] > limit:
                yield node.name


def drawn_verdicts(seed: int) -> Iterator[tuple[str, Verdict]]:
    """On a drawn model: as ONNX Runtime quantises it, and a third as we do. Every other ten get a real input."""
    rng, scheme, own = (
        np.random.default_rng(seed),
        list(SCHEMES)[seed % len(SCHEMES)],
        OWN[seed // 20 % len(OWN)],
    )
    model = drawn_model(rng)
    unseen, *samples = samples_for(model, rng, 17)
    source, theirs = npusim.load(model), quantised.quantised(model, samples, scheme)
    options = {"inputs": unseen if seed // 10 % 2 else None, "with_cycles": False}
    verdict = verify(source, npusim.load(theirs), **options)
    broken = verdict.fault and set(lost_activations(model, theirs)) & set(verdict.fault.sources)
    yield "ONNX Runtime, with an activation lost" if broken else "ONNX Runtime", verdict
    if seed % 3:
        return
    yield (
        "ours, as a second model",
        verify(source, npusim.compile(source, calibration=samples, **own).graph, **options),
    )
    yield "ours, pass by pass", verify(source, calibration=samples, threads=1, **own, **options)


def alarms(total: str = "1000", first: str = "0") -> None:
    tally: Counter[str] = Counter()
    for seed in range(int(first), int(first) + int(total)):
        for kind, verdict in drawn_verdicts(seed):
            tally[f"{kind}: {'passed' if verdict.ok else 'failed'}"] += 1
            if verdict.fault:
                print(seed, kind, verdict.fault, flush=True)
    print(dict(sorted(tally.items())))


def with_wrong_integer(graph: Graph, rng: np.random.Generator) -> tuple[str, Graph]:
    """A fixed-point graph with one multiplier, shift, zero point or table changed."""
    flat = Flat.of(graph, {}).graph
    sites = [(op, place) for op in flat.ops if op.kind == "requantize" for place in (1, 2, 3)]
    sites += [(op, place) for op in flat.ops if op.kind == "apply_scale" for place in (1, 2)]
    sites += [(op, 0) for op in flat.ops if op.kind == "table"] * 3
    (chosen, place), b = sites[rng.integers(len(sites))], Builder()
    what = ("table", "multiplier", "shift", "zero point")[place]

    def changed(values: np.ndarray, low: float, high: float) -> np.ndarray:
        new = {
            "table": np.roll(values, rng.integers(1, 40))
            if rng.integers(2)
            else values * rng.uniform(0.3, 0.98),
            "multiplier": values * rng.uniform(0.3, 0.98),
            "shift": values + rng.choice([-2, -1, 1, 2]),
            "zero point": values + rng.choice([-1, 1]) * (high - low) * rng.uniform(0.005, 0.3),
        }[what]
        some = rng.random(values.shape) < (0.25 if values.size > 8 and rng.integers(3) == 0 else 1)
        return np.clip(np.where(some, new, values), low, high).astype(values.dtype)

    def add(op: Op, operands: list[Value]) -> tuple[Value, ...]:
        attrs = dict(op.attrs)
        if op is chosen and place:
            operands[place] = b.constant(
                changed(operands[place].recipe.array().astype(np.int64), *operands[place].dtype.range).astype(
                    operands[place].dtype.numpy
                )
            )
        elif op is chosen:
            entries = np.array(attrs["entries"])
            attrs["entries"] = changed(entries, entries.min(), entries.max())
        return b.emit(op.kind, operands, attrs, name=op.name, sources=op.sources).results

    results = inline(flat, [b.input(name, x.shape, x.dtype) for name, x in flat.inputs.items()], add)
    return f"the {what} of {chosen.name}", b.build(dict(zip(flat.outputs, results)))


@cache
def _clean(seed: int, scheme: str | int) -> tuple[Graph, object, Feeds, float]:
    rng = np.random.default_rng(seed)
    model = small_cnn(seed) if seed % 2 else drawn_model(rng)
    unseen, *samples = samples_for(model, rng, 17)
    source, want = npusim.load(model), outputs(model, unseen)
    if isinstance(scheme, str):
        lowered = quantised.quantised(model, samples, scheme)
        return source, lowered, unseen, error(outputs(lowered, unseen), want)
    program = npusim.compile(source, calibration=samples, **OWN[scheme])
    return source, program.graph, unseen, error(list(program.run(unseen).outputs.values()), want)


def harmful_mutations(seed: int) -> Iterator[tuple[str, Graph, Graph, Feeds]]:
    """Those that move the output by more than three times the clean model's error."""
    rng, schemes = (
        np.random.default_rng(seed),
        cycle(["qdq", 0, "operators-channel", 1, "qdq-channel", "qdq-u8"]),
    )
    for index, scheme in zip(count(), schemes):
        source, clean, feeds, loss = _clean(100 * seed + index // 6 % 24, scheme)
        if isinstance(scheme, str):
            try:
                what, model = quantised.mutated(clean, rng)
                got, before, wrong = outputs(model, feeds), outputs(clean, feeds), npusim.load(model)
            except Exception:  # ONNX Runtime refuses some zero points, and leaves some models in float
                continue
        elif any(op.kind in ("requantize", "table") for op in Flat.of(clean, {}).graph.ops):
            what, wrong = with_wrong_integer(clean, rng)
            got, before = (
                list(npusim.compile(x, passes=[]).run(feeds).outputs.values()) for x in (wrong, clean)
            )
        else:
            continue
        if loss < BROKEN and (moved := error(got, before)) > 3 * loss:
            yield (
                f"{scheme}, model {index // 6 % 24}: {what} moves it by {moved:.1%}, against {loss:.1%}",
                source,
                wrong,
                feeds,
            )


def mutations(total: str = "200", seed: str = "0") -> None:
    tally: Counter[str] = Counter()
    for _, (what, source, wrong, feeds) in zip(range(int(total)), harmful_mutations(int(seed))):
        for mode, inputs in (("given", feeds), ("drawn", None)):
            caught = not verify(source, wrong, inputs=inputs, with_cycles=False).ok
            tally[f"caught on {mode} inputs"] += caught
            if not caught:
                print(f"missed on {mode} inputs: {what}", flush=True)
    print(f"of {total}:", dict(tally))


def networks(*paths: str) -> None:
    """Each in two of ONNX Runtime's schemes, and in our own."""
    schemes = cycle(SCHEMES)
    for path in map(Path, paths):
        rng = np.random.default_rng(0)
        model = quantised.with_weights(path, rng)
        source, samples = npusim.load(model), samples_for(model, rng, 3)
        for scheme in (next(schemes), next(schemes), "ours"):
            if scheme == "ours":
                lowered = npusim.compile(source, calibration=samples, **OWN[0]).graph
            else:
                lowered = npusim.load(quantised.quantised(model, samples, scheme))
            start = time.process_time()
            verdict = verify(source, lowered)
            seconds, peak = (
                time.process_time() - start,
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
            )
            print(
                f"{path.stem}, {scheme}: {seconds:.1f} s, {peak} MB so far, {verdict.fault or 'ok'}",
                flush=True,
            )


if __name__ == "__main__":
    {"alarms": alarms, "mutations": mutations, "networks": networks}[sys.argv[1]](*sys.argv[2:])
