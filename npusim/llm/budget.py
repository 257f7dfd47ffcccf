"""Which layers need more bits: the mix of some formats that loses least within a budget of bytes.

Small errors add their divergences, and each grows with the square of its error. So one run for each linear,
with the error of the smallest format, gives its cost in every format, and the mix is a knapsack problem.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from npusim.ir import Array, require
from npusim.llm.layers import Linears, kind_of
from npusim.llm.programs import Programs, Progress
from npusim.llm.workload import Estimate


def best_mix(
    linears: Linears, formats: Mapping[str, tuple[Programs, Estimate]], budget: int, progress: Progress | None
) -> dict[str, str]:
    """As the `weights` of `compile`. It is for layers that `formats` do not already set apart."""
    layers, names = (
        list(linears.weights),
        sorted(formats, key=lambda name: formats[name][1].prefill.weight_bytes),
    )
    sizes = np.array([_sizes(formats[name][1], linears.weights.values()) for name in names]).T
    others = formats[names[0]][1].prefill.weight_bytes - sizes[:, 0].sum()
    least = others + sizes.min(axis=1).sum()
    require(
        least <= budget,
        f"no mix fits {budget:,} bytes: the smallest takes {least:,}; add a format with fewer bits",
    )

    coarsest, alone = linears.errors(formats[names[0]][0]), []
    for layer in layers:
        alone.append(max(linears.divergence({layer: coarsest[layer]}), 0))
        if progress:
            progress(len(alone), len(layers))
    errors = (coarsest if name == names[0] else linears.errors(formats[name][0]) for name in names)
    squares = np.array(
        [[np.square(each[layer], dtype=np.float64).sum() for layer in layers] for each in errors]
    ).T
    losses = np.array(alone)[:, None] * squares / np.maximum(squares[:, :1], np.finfo(float).tiny)
    return _patterns(dict(zip(layers, (names[index] for index in knapsack(losses, sizes, budget - others)))))


def _sizes(cost: Estimate, constants: Iterable[str]) -> list[int]:
    """The bytes of each layer's weights, as the target holds them."""
    sizes: Counter[str] = Counter()
    for constant in cost.passes["prefill"][0].graph.constants:
        sizes[constant.name] += constant.type.nbytes
    return [sizes[name] for name in constants]


def knapsack(losses: Array, sizes: Array, room: int) -> Array:
    """The column to take in each row, for the least loss whose sizes fit."""
    from scipy.optimize import LinearConstraint, milp
    from scipy.sparse import eye, kron

    rows, columns = losses.shape
    extra = sizes - sizes.min(axis=1, keepdims=True)
    unit = max(
        np.gcd.reduce(extra, axis=None), 1
    )  # in whole units, the solver's tolerance cannot break the budget
    one_each = LinearConstraint(kron(eye(rows), np.ones((1, columns))), 1, 1)
    within = LinearConstraint(extra.ravel() // unit, ub=(room - sizes.min(axis=1).sum()) // unit)
    scaled = losses.ravel() * 1e6 / (losses.max() or 1)
    solved: Any = milp(scaled, constraints=[one_each, within], integrality=1, options={"mip_rel_gap": 1e-3})
    return np.asarray(solved.x.reshape(rows, columns).argmax(axis=1))


def _patterns(schemes: Mapping[str, str]) -> dict[str, str]:
    """The commonest format, then that of each kind of layer, then single layers. Later patterns win."""

    def commonest(chosen: list[str]) -> str:
        return Counter(chosen).most_common(1)[0][0]

    by_kind = defaultdict(list)
    for layer, scheme in schemes.items():
        by_kind[kind_of(layer)].append(scheme)
    usual, kinds = (
        commonest(list(schemes.values())),
        {kind: commonest(chosen) for kind, chosen in by_kind.items()},
    )
    single = {
        x.removeprefix("model."): scheme for x, scheme in schemes.items() if scheme != kinds[kind_of(x)]
    }
    return {"*": usual, **{kind: scheme for kind, scheme in kinds.items() if scheme != usual}, **single}
