"""Attention. Its result is stored as `[batch, tokens, heads, size]`, which is what usually reads it next."""

from math import nan

from npusim.ir import F32, Op, Value
from npusim.kernels.matrix.attention import LANES, attention, plan_workspace
from npusim.ops.matmul import activation_format
from npusim.ops.rules import split_start
from npusim.runtime.lowering.panels import with_dense_rows
from npusim.runtime.lowering.quantised import as_floats
from npusim.runtime.lowering.registry import lowers
from npusim.runtime.planning.arguments import Argument, ceil_div, maximum, minimum
from npusim.runtime.planning.epilogue import epilogue_of
from npusim.runtime.planning.plan import Plan
from npusim.runtime.planning.steps import nest_of
from npusim.runtime.planning.views import Axis, View, merged

_LEAST_ROWS = 96  # of a chunk: enough to pay for transposing the keys
_SCORES = 33 << 10  # of a chunk that has more rows
_CHUNKS = 24  # for each further thread
_FAR = 1 << 40  # further than any key


@lowers("attention")
def attend(plan: Plan, op: Op) -> None:
    (q, k, v, *rest), attrs = op.operands, op.attrs
    mask, start = split_start(rest, attrs["resume"])
    queries, cache = plan.rows(q, F32), _cache_kind(k) if _cache_kind(k) == _cache_kind(v) else None
    (keys, key_scales, key_arguments), (values, value_scales, value_arguments) = (
        _cache(plan, x, cache) for x in (k, v)
    )
    masks = _mask(plan, mask, queries, keys) if mask else queries
    starts = plan.rows(start) if start else queries
    epilogue = epilogue_of(plan, op.result, split=2, order=(0, 2, 1, 3))

    batch, heads, tokens, _ = queries.shape
    sharing, valid_tokens, valid_keys = heads // keys.shape[1], queries.sizes[2], keys.sizes[2]
    tensors = [queries, keys, key_scales, values, value_scales, masks, starts]
    runs = [sharing, 1, 1, 1, 1, sharing, sharing]  # how many of its heads each has for one key head
    batches = Axis(batch, queries.sizes[0], (*(x.strides[0] * x.itemsize for x in tensors), tokens, 0))
    head_strides = (x.strides[1] * x.itemsize * run for x, run in zip(tensors, runs))
    key_heads = Axis(keys.shape[1], keys.sizes[1], (*head_strides, 0, sharing * op.result.shape[3]))
    loops, count = nest_of(merged([batches, key_heads]), [*(x.address for x in tensors), 0, 0])

    key_block = max(1, min(attrs["key_block"] or _FAR, keys.shape[2]))
    most_rows = max(_LEAST_ROWS, _SCORES // max(key_block, 128))
    least, most = (max(1, min(tokens, rows // max(1, sharing))) for rows in (_LEAST_ROWS, most_rows))
    wanted = ceil_div((plan.threads - 1) * _CHUNKS, maximum(count, 1))
    parts = maximum(ceil_div(valid_tokens, most), minimum(wanted, ceil_div(valid_tokens, least)))
    chunk_tokens = ceil_div(valid_tokens, maximum(parts, 1))
    workspace, scratch = plan_workspace(most * sharing, k.shape[3], v.shape[3], key_block)
    place = valid_keys - valid_tokens + attrs["shift"]
    sight = (
        place + 1 - attrs["window"] if attrs["window"] else -_FAR,
        place + 1 if attrs["causal"] else _FAR,
    )
    floor = nan if attrs["mask_floor"] is None else attrs["mask_floor"]
    job = (
        *(loops, sharing, valid_tokens, chunk_tokens, _strides(queries), key_arguments, value_arguments),
        *(int(mask is not None), _strides(masks), int(start is not None), _strides(starts)),
        *((*sight, valid_keys), key_block, attrs["scale"], attrs["softcap"], floor),
        *(int(attrs["raw"]), workspace, epilogue.address),
    )
    plan.call(
        attention(cache or "f32", attrs["acc"].value),
        count * ceil_div(valid_tokens, maximum(chunk_tokens, 1)) if heads else 0,
        scratch,
        job=job,
    )


def _strides(view: View) -> tuple[int, int]:
    return view.strides[1] * view.itemsize, view.strides[2] * view.itemsize


def _cache_kind(x: Value) -> str | None:
    """The kernel's name for keys or values that it can read as they are."""
    if not x.type.quantised:
        return x.dtype.value
    format, size = x.type.format, x.shape[3]
    whole_vectors = format.groups(size) == 1 or format.group_size(size) % LANES == 0
    return "i8" if format == activation_format(format.group) and whole_vectors else None


def _cache(plan: Plan, x: Value, kind: str | None) -> tuple[View, View, tuple[Argument, ...]]:
    """The elements and the scales of keys or values, and their `Cache`."""
    size = x.shape[3]
    if kind == "i8":
        codes, scales = with_dense_rows(plan, plan.parts(x))
        return codes, scales, (size, _strides(codes)[1], x.type.format.group_size(size), _strides(scales)[1])
    view = plan.rows(x) if kind else as_floats(plan, x)
    return view, view, (size, _strides(view)[1], size, 0)


def _mask(plan: Plan, mask: Value, queries: View, keys: View) -> View:
    """Broadcast to the scores, with the keys contiguous."""
    view = plan.view(mask)
    view = view.broadcast((*view.shape[:-1], keys.shape[2]), (*view.sizes[:-1], keys.sizes[2]))
    if not (view.has_dense_rows and view.dtype is F32):
        view = plan.arranged(view, F32)
    return view.broadcast((*queries.shape[:3], keys.shape[2]), (*queries.sizes[:3], keys.sizes[2]))
