"""How often `verify` cries wolf on drawn graphs, and how long it takes on MiniLM.

python -m benchmarks.verify alarms [COUNT]
python -m benchmarks.verify minilm
"""

import sys
import time
from collections import Counter

from hypothesis import HealthCheck, Phase, given, reject, seed, settings
from hypothesis import strategies as st

import npusim
from npusim.ir import Builder, Graph
from npusim.testing.strategies import graphs
from npusim.verify import Fault, Verdict, verify

LOWERINGS = [
    {},
    {"passes": ["decompose"]},
    {"amp": "fp16"},
    {"amp": "bf16:O2"},
    {"weights": "int4:g8"},
    {"weights": "int8:asym", "activations": "int8"},
    {"weights": "int4:g32:asym", "amp": "fp16:O2"},
    {"target": "intel-npu3720"},
    {"target": "kunlun-r200"},
]


def disguised(graph: Graph) -> Graph:
    """The graph as another compiler might hand it over: with names of its own, and copies of the weights."""
    b = Builder()
    values = {x: b.input(name, x.shape, x.type.element) for name, x in graph.inputs.items()}
    values |= {x: b.constant(x.recipe.read()) for x in graph.constants}
    for index, op in enumerate(graph.ops):
        new = b.emit(op.kind, [values[x] for x in op.operands], op.attrs, name=f"n{index}")
        values.update(zip(op.results, new.results))
    return b.build({name: values[x] for name, x in graph.outputs.items()})


def false_alarms(graph: Graph, options: dict) -> dict[str, Fault | None]:
    """What `verify` says of a right lowering: pass by pass, and as a second model."""
    lowered = disguised(npusim.compile(graph, **options).graph)
    verdicts = {
        "passes and kernels": verify(graph, threads=1, **options),
        "second model": verify(graph, lowered, with_cycles=False),
    }
    return {mode: None if _is_ruined(graph, x) else x.fault for mode, x in verdicts.items()}


def _is_ruined(graph: Graph, verdict: Verdict) -> bool:
    """Drawn graphs do overflow fp16. Then a fault of range is right, if the graph as written has none."""
    if [fault.cause for fault in verdict.faults] != ["range"] or max(verdict.outputs.values()) < 0.25:
        return False
    return verify(graph, threads=1, passes=[]).ok


def alarms(count: str = "1000") -> None:
    tally: Counter[str] = Counter()

    @seed(0)
    @settings(
        max_examples=int(count),
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(graphs(), st.sampled_from(LOWERINGS))
    def draw(graph: Graph, options: dict) -> None:
        try:
            npusim.compile(graph, **options)
        except npusim.NpusimError:  # a target lacks the format that was drawn
            reject()
        tally["graphs"] += 1
        for mode, fault in false_alarms(graph, options).items():
            tally[f"alarms, {mode}"] += fault is not None
            if fault:
                print(options, fault, graph, sep="\n")

    draw()
    print(dict(tally))


def minilm() -> None:
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for options in ({}, {"target": "intel-npu3720"}, {"weights": "int4:g32", "activations": "int8"}):
        start = time.perf_counter()
        verdict = verify(npusim.load(path, {"sequence_length": 128}), **options)
        print(f"{time.perf_counter() - start:.1f} s, ok: {verdict.ok}, {options}")


if __name__ == "__main__":
    {"alarms": alarms, "minilm": minilm}[sys.argv[1]](*sys.argv[2:])
