"""Times every plan of a small one-op program. It shares nothing with the search but the timing."""

from itertools import permutations, product
from math import prod

from npusim.schedule.plans import LoopNest, Tiled
from npusim.schedule.routines import build_routine
from npusim.timing.costs import CostModel
from npusim.timing.events import Timer


def plans(sizes, cores, unit):
    """Every multiple of `unit` as a step, in every order, on any cores, with one or two buffers."""
    for steps in product(*(range(unit, size + 1, unit) for size in sizes.values())):
        cut = {dim: step for dim, step in zip(sizes, steps) if step < sizes[dim]}
        summed = [Tiled("k", cut.pop("k"), 1)] if "k" in cut else []
        for order, buffers in product(permutations(cut), (1, 2)):
            for spread in product(range(1, cores + 1), repeat=len(order)):
                if prod(spread) <= cores:
                    yield LoopNest((*map(Tiled, order, map(cut.get, order), spread), *summed), buffers)


def fewest_cycles(program, unit=1):
    (step,), target = program.steps, program.target
    model = CostModel(step.task.pipeline, target)
    sizes = {name: dim.size for name, dim in step.task.pipeline.tiling.dims.items()}
    routines = (build_routine(step.task, plan, target) for plan in plans(sizes, target.cores, unit))
    return min(
        Timer(model, step.task, routine, {}).time().cycles
        for routine in routines
        if all(
            routine.bytes_in(name) <= getattr(target, name).bytes for name in ("scratchpad", "accumulator")
        )
    )
