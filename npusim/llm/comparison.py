"""Weight formats side by side: what each costs in quality, and what it gains in size and speed."""

from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.checkpoint import Checkpoint, open_checkpoint
from npusim.ir import Array, require
from npusim.llm.budget import best_mix
from npusim.llm.layers import Linears
from npusim.llm.model import LLM
from npusim.llm.programs import Programs, Progress
from npusim.llm.quality import Interval, divergence, geometric_mean, log_probabilities
from npusim.llm.workload import Estimate, Workload, require_count
from npusim.quant import parse_scheme
from npusim.target import Target, load_target
from npusim.target.files import parse_value

FLOAT, MIX = "float", "mix"
USUAL_FORMATS = ("int8", "int4:g32", "int4:g128", "int4")

_LONGEST_TOKEN = 64  # characters, on average; the rest of a long text is not worth tokenising
_PROBE_TOKENS = 128  # on which the losses of single layers are measured
_BUDGET_TOKENS = 256  # the same, where a mix is chosen by them


class FormatRow(msgspec.Struct, frozen=True, kw_only=True):
    """One format on the target. Its quality is held against the float32 model on `generic`."""

    weights: str
    weight_bytes: int
    perplexity: Interval
    perplexity_ratio: Interval
    """Over the reference's. Both read the same tokens, so this interval is far narrower than the other."""
    kl_divergence: float
    """In nats per token."""
    top_token_agreement: float
    first_token_seconds: float
    tokens_per_second: float | None
    fits: bool | None
    kind_divergences: dict[str, float]
    """The KL divergence that each kind of linear causes alone, greatest first."""
    layer_errors: dict[str, float]
    """The relative error of each linear's result on the reference's inputs, greatest first."""


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """What `compare` finds: a row for each format that the target runs."""

    format: int = 1
    model: str
    target: str
    tokens: int
    """How many were predicted."""
    prompt_tokens: int
    new_tokens: int
    set_apart: dict[str, str]
    """The schemes of layers that do not follow a row's format, by pattern."""
    reference_perplexity: Interval
    rows: list[FormatRow]
    refused: dict[str, str]
    """Why the target cannot run a format."""
    mix: dict[str, str] | None = None
    """The `weights` of the row `mix`, which loses least within the budget."""

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data


def compare(
    model: str | Path,
    text: str | Sequence[int],
    formats: str | Sequence[str] = USUAL_FORMATS,
    target: str | Path | Target = "generic",
    *,
    tokens: int = 2048,
    window: int = 512,
    prompt_tokens: int = 128,
    new_tokens: int = 64,
    threads: int | None = None,
    progress: Progress | None = None,
    weights: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    budget: int | str | None = None,
    **options: Any,
) -> Comparison:
    """Reads the first `tokens` of a text, a `window` at a time, in float and in each format.

    Speeds are for a request of `prompt_tokens` and `new_tokens`. `weights` sets layers apart in every format,
    and the other options are those of `load`. A `budget` of bytes, such as `100MiB`, adds the best mix of the formats.
    """
    require_count("tokens", tokens, least=3)
    require_count("window", window, least=3)
    room = parse_value(budget)
    require(
        budget is None or (isinstance(room, int | float) and 0 < room < inf),
        f"the budget {budget!r} is no size; write 100MiB",
    )
    workload, chip = Workload(prompt_tokens, new_tokens), load_target(target, set)
    choices = {FLOAT: {**options, "activations": None}}
    for name in [formats] if isinstance(formats, str) else formats:
        choices[str(parse_scheme(name))] = {**options, "weights": {"*": name, **(weights or {})}}
    checkpoint = open_checkpoint(model)
    reference = LLM(Programs(checkpoint))
    given = reference.text.encode(text[: tokens * _LONGEST_TOKEN]) if isinstance(text, str) else text
    ids = list(given[:tokens])
    require(len(ids) >= 3, "the text is too short; give a few thousand tokens")
    window = min(window, checkpoint.config.longest_context)

    candidates, refused = _candidates(checkpoint, chip, choices, workload)
    probe = _PROBE_TOKENS if budget is None else _BUDGET_TOKENS
    linears, mix = Linears(checkpoint, ids[: min(window, probe)], threads), None
    if budget is not None:
        costs = {name: (llm.programs, cost) for name, (llm, cost) in candidates.items() if name != FLOAT}
        chosen = best_mix(linears, costs, int(room), progress)
        mix = {
            pattern: scheme for pattern, scheme in chosen.items() if pattern not in (weights or {})
        } | dict(weights or {})
        candidates |= _candidates(checkpoint, chip, {MIX: {**options, "weights": mix}}, workload)[0]
    expected, scores = _read(
        reference, [llm for llm, _ in candidates.values()], ids, window, threads, progress
    )
    return Comparison(
        model=str(model),
        target=chip.name,
        tokens=len(expected),
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        set_apart=dict(weights or {}),
        reference_perplexity=geometric_mean(expected),
        rows=[
            _row(name, cost, score, expected, *linears.losses(llm.programs))
            for (name, (llm, cost)), score in zip(candidates.items(), scores)
        ],
        refused=refused,
        mix=mix,
    )


def _candidates(
    checkpoint: Checkpoint, target: Target, choices: dict[str, dict[str, Any]], workload: Workload
) -> tuple[dict[str, tuple[LLM, Estimate]], dict[str, str]]:
    candidates, refused = {}, {}
    for name, options in choices.items():
        try:
            programs = Programs(checkpoint, target, **options)
            candidates[name] = LLM(programs), programs.estimate(workload)
        except NpusimError as error:
            refused[name] = str(error)
    if not candidates.keys() - {FLOAT} and refused:
        raise NpusimError(refused.popitem()[1])
    return candidates, refused


def _read(
    reference: LLM,
    models: list[LLM],
    ids: list[int],
    window: int,
    threads: int | None,
    progress: Progress | None,
) -> tuple[Array, list[Array]]:
    """For each predicted token: the reference's surprise, and each model's surprise, divergence and agreement."""
    expected: list[Array] = []
    scores: list[list[Array]] = [[] for _ in models]
    starts = range(0, len(ids) - 1, window)
    for done, start in enumerate(starts):
        piece = ids[start : start + window]
        wanted = np.arange(len(piece) - 1), piece[1:]
        truth = log_probabilities(reference.logits(piece, threads)[:-1])
        expected.append(-truth[wanted])
        for index, llm in enumerate(models):
            guess = log_probabilities(llm.logits(piece, threads)[:-1])
            agreement = guess.argmax(axis=1) == truth.argmax(axis=1)
            scores[index].append(np.stack([-guess[wanted], divergence(truth, guess), agreement]))
            if progress:
                progress(done * len(models) + index + 1, len(starts) * len(models))
    return np.concatenate(expected), [np.concatenate(parts, axis=1) for parts in scores]


def _greatest_first(values: dict[str, float]) -> dict[str, float]:
    return dict(sorted(values.items(), key=lambda item: -item[1]))


def _row(
    name: str,
    cost: Estimate,
    scores: Array,
    expected: Array,
    errors: dict[str, float],
    kinds: dict[str, float],
) -> FormatRow:
    surprise, distance, agreement = scores
    return FormatRow(
        weights=name,
        weight_bytes=cost.prefill.weight_bytes,
        perplexity=geometric_mean(surprise),
        perplexity_ratio=geometric_mean(surprise - expected),
        kl_divergence=float(distance.mean()),
        top_token_agreement=float(agreement.mean()),
        first_token_seconds=cost.prefill.seconds,
        tokens_per_second=cost.tokens_per_second,
        fits=cost.fits,
        kind_divergences=_greatest_first(kinds),
        layer_errors=_greatest_first(errors),
    )
