"""Keeps a tied embedding and its head one constant, when a pass has narrowed or quantised the head."""

from collections.abc import Mapping

from npusim.ir import Builder, Graph, Op, Recipe, Value
from npusim.ir.recipes import Cast, Dequantise, Quantise, Transposed
from npusim.ir.rewrite import Match, either, op, rule
from npusim.passes.base import Context


def _stored(recipe: Recipe) -> Recipe:
    """The recipe without its changes of precision."""
    if isinstance(recipe, Cast | Quantise | Dequantise):
        return _stored(recipe.source)
    return _stored(recipe.source).transpose(recipe.perm) if isinstance(recipe, Transposed) else recipe


def _other_table(m: Match) -> Value | None:
    heads: Mapping[str, Value] = m.context
    return None if heads.get(m.root.name) is m["table"] else heads.get(m.root.name)


_LOOKUP = op("gather", "table", "indices")


@rule(either(_LOOKUP, op("cast", _LOOKUP)).deriving("head", _other_table))
def tie_embedding(b: Builder, m: Match) -> Value:
    """An embedding that shares its table with a head gathers from what the head has become."""
    return b.convert(b.gather(m["head"], m["indices"]), m.root.result.dtype)


def _giving_the_rows(gather: Op, graph: Graph) -> Op:
    """The gather, or the cast that follows it, so that rows need not pass through the old table's dtype."""
    readers = graph.users.get(gather.result, [])
    alone = len(readers) == 1 and gather.result not in graph.outputs.values()
    return readers[0] if alone and readers[0].kind == "cast" else gather


def keep_tied(graph: Graph, context: Context) -> Graph:
    weights = [op.operands[1] for op in graph.ops if op.kind == "matmul" and op.attrs["transpose_b"]]
    in_use = {w.recipe: w for w in weights if w.recipe and w.rank == 2}
    by_table = {_stored(recipe): w for recipe, w in in_use.items()}
    heads = {}
    for gather in graph.ops if context.enabled(tie_embedding.name) else ():
        table = gather.operands[0].recipe if gather.kind == "gather" and gather.attrs["axis"] == 0 else None
        if table and table not in in_use and (head := by_table.get(_stored(table))):
            heads[_giving_the_rows(gather, graph).name] = head
            context.note(f"a tied embedding is gathered from its {head.type.element} head", gather)
    return context.rewrite(graph, [tie_embedding], heads) if heads else graph
