"""Which experts a request uses: as an estimate assumes it, and as it really happened."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from npusim.frontends.checkpoint.config import Config
from npusim.ir import Array
from npusim.ops.routing import expected_experts


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    experts: int
    per_token: int
    prefill: float
    """The distinct experts that the prompt uses in a layer, on average."""
    decode: float
    """The same for one step of decoding."""
    skew: float
    """The exponent of Zipf's law for the experts' popularity: as assumed, or as it best fits what happened."""
    counts: dict[str, list[int]] | None = None
    """If it happened: how many tokens chose each expert, by router."""

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data


def assumed_routing(config: Config, skew: float, prompt: int, batch: int) -> Routing:
    sizes = config.num_experts, config.num_experts_per_tok
    prefill, decode = (expected_experts(*sizes, skew, tokens) for tokens in (prompt * batch, batch))
    return Routing(experts=sizes[0], per_token=sizes[1], prefill=prefill, decode=decode, skew=skew)


def observed_routing(config: Config, steps: list[Mapping[str, Array]]) -> Routing:
    """From the choices of each router in each run, of which the first is the prefill."""
    experts, slots = config.num_experts, config.num_experts_per_tok
    counts: dict[str, Any] = defaultdict(int)
    for step in steps:
        for router, chosen in step.items():
            counts[router] += np.bincount(chosen.ravel(), minlength=experts)
    prefill = float(np.mean([len(np.unique(chosen)) for chosen in steps[0].values()]))
    # The skew with which an estimate would expect the experts that the prompt used.
    tokens, skews = next(iter(steps[0].values())).size // slots, np.arange(0, 4, 0.05).round(2)
    skew = min(
        map(float, skews),
        key=lambda skew: round(abs(expected_experts(experts, slots, skew, tokens) - prefill), 1),
    )
    by_router = {router: tally.tolist() for router, tally in counts.items()}
    return Routing(
        experts=experts, per_token=slots, prefill=prefill, decode=slots, skew=skew, counts=by_router
    )
