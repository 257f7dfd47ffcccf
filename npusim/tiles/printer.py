"""Writing a tile program as text. docs/tiles.md describes the format."""

import json
from collections.abc import Iterator, Sequence

from npusim.tiles.program import Command, Loop, Routine, Step, TileProgram

FORMAT = 2


def to_text(program: TileProgram) -> str:
    """Each routine stands just before the first step that uses it."""
    lines = [f"tiles {FORMAT}", *(f"split {json.dumps(name)}" for name in program.split.names)]
    lines += [
        f"stripe {json.dumps(x.first)} {json.dumps(x.last)} rows {x.rows}" for x in program.split.chains
    ]
    joined = (op for op in program.tensors.joins.copied if op not in program.split.joins)
    lines += [f"join {json.dumps(op.name)}" for op in joined]
    for name, value in program.graph.inputs.items():
        if place := program.allocation.get(value):
            lines.append(f"keep {json.dumps(name)} {place.memory}@{place.start}")
    names: dict[Routine, str] = {}
    for step in program.steps:
        if step.routine not in names:
            names[step.routine] = name = f"r{len(names)}"
            lines += ["", f"routine {name}  # {summary(step)}", *routine_lines(step.routine), "end"]
        words = ["step", json.dumps(step.op.name), names[step.routine]]
        words += [f"{name}@{address}" for name, address in step.addresses.items()]
        for index, base in enumerate(map(program.tensors.base, step.op.results)):
            if place := program.allocation.get(base):
                words += ["keep", f"out{index}", f"{place.memory}@{place.start}"]
        words += [f"prefetch {step.prefetch}"] * bool(step.prefetch) + ["overlap"] * step.overlap
        lines.append(" ".join(words))
    return "\n".join(lines) + "\n"


def summary(step: Step) -> str:
    """What a step computes, and the sizes of the dimensions along which it can be cut."""
    sizes = " ".join(f"{name}={dim.size!r}" for name, dim in step.task.pipeline.tiling.dims.items())
    return f"{step.op.label} {sizes}".rstrip()


def routine_lines(routine: Routine) -> Iterator[str]:
    for name, buffer in routine.buffers.items():
        yield f"  buffer {name} {buffer.memory} {buffer.slot_bytes} x {buffer.slots}"
    for name in routine.direct:
        yield f"  direct {name}"
    for name, count in routine.tokens.items():
        yield f"  token {name} {count}"
    yield from _body_lines(routine.body, "  ")


def _body_lines(body: Sequence[Command | Loop], indent: str) -> Iterator[str]:
    for item in body:
        if isinstance(item, Command):
            yield f"{indent}{item}"
        else:
            yield f"{indent}for {item.dim} step {item.step}" + f" cores {item.cores}" * (item.cores > 1)
            yield from _body_lines(item.body, indent + "  ")
            yield f"{indent}end"
