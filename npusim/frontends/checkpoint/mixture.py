"""A decoder's mixture of experts: the router, the chosen experts, and any that all tokens share."""

from math import inf

from npusim.frontends.checkpoint.blocks import Blocks
from npusim.ir import F32, Value
from npusim.ops.experts import expert_linear, picked, top_k, weighted_sum, with_slots


def mixture(blocks: Blocks, x: Value, block: str) -> tuple[Value, Value]:
    """The result, and the experts that each token chose."""
    b, config = blocks.b, blocks.config
    logits = blocks.linear(x, f"{block}.gate")
    with b.at(f"{block}.route", [f"{block}.gate"]):
        weights, chosen = (_by_groups if config.n_group else _by_softmax)(blocks, logits, block)

    def project(rows: Value, role: str) -> Value:
        name = f"{block}.experts.{role}_proj"
        bias = blocks.modules[name].bias
        with b.at(name):
            biases = b.constant(bias.cast(F32), f"{name}.bias") if bias else None
            return expert_linear(b, rows, blocks.weight(name), chosen, biases)

    with b.at(f"{block}.experts"):
        rows = with_slots(b, x)
        inner = blocks.activated(f"{block}.experts", project(rows, "gate"), project(rows, "up"))
        y = weighted_sum(b, project(inner, "down"), weights)
    for name, width in config.shared_experts.items():
        shared = blocks.mlp(x, f"{block}.{name}", width)
        with b.at(f"{block}.{name}.add", [f"{block}.{name}"]):
            if f"{block}.{name}_gate" in blocks.modules:
                shared = b.mul(shared, b.sigmoid(blocks.linear(x, f"{block}.{name}_gate")))
            y = b.add(y, shared)
    return y, chosen


def _by_softmax(blocks: Blocks, logits: Value, block: str) -> tuple[Value, Value]:
    b, count = blocks.b, blocks.config.num_experts_per_tok
    if not blocks.config.norm_topk_prob:
        return top_k(b, b.softmax(logits), count)
    best, chosen = top_k(b, logits, count)
    return b.softmax(best), chosen


def _by_groups(blocks: Blocks, logits: Value, block: str) -> tuple[Value, Value]:
    """DeepSeek's: experts come from the groups whose two best are best. A bias steers the choice alone."""
    b, config, (*tokens, count) = blocks.b, blocks.config, logits.shape
    groups, scores = config.n_group or 1, b.sigmoid(logits)
    biased = b.add(scores, blocks.vector(f"{block}.gate.e_score_correction_bias", (count,)))
    if config.topk_group < groups:
        grouped = b.reshape(biased, shape=(*tokens, groups, count // groups))
        merits = b.reshape(b.reduce(top_k(b, grouped, 2)[0], kind="sum", axis=-1), shape=(*tokens, groups))
        best = with_slots(b, top_k(b, merits, config.topk_group)[1])
        places = b.reshape(b.iota(size=groups), shape=(groups, 1))
        kept = b.reduce(b.cast(b.eq(places, best), to=F32), kind="max", axis=-1)
        biased = b.reshape(b.select(b.eq(kept, 0), -inf, grouped), shape=logits.shape)
    chosen = top_k(b, biased, config.num_experts_per_tok)[1]
    weights = picked(b, scores, chosen)
    if config.norm_topk_prob:
        weights = b.div(weights, b.add(b.reduce(weights, kind="sum", axis=-1), 1e-20))
    return blocks.scaled(weights, config.routed_scaling_factor), chosen
