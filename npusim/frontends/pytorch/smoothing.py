"""Respells the calls of a valid program at which PyTorch's ONNX exporter stops, or which it gets wrong."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from npusim.ir import require

_ATEN = torch.ops.aten


def _pool_with_divisor(
    pool: Any,
    axes: int,
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The exporter drops the divisor."""
    if divisor_override is None:
        return NotImplemented
    require(not ceil_mode, "an average pool cannot have both ceil_mode and divisor_override; pad its input")
    window = prod(kernel_size) ** (axes // len(kernel_size))
    return pool(x, kernel_size, stride or kernel_size, padding) * (window / divisor_override)


def _scatter_mean(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    """The exporter keeps one of the values in place of their mean."""
    if reduce != "mean":
        return NotImplemented
    total, count = (
        start.scatter_reduce(dim, index, added, "sum", include_self=include_self)
        for start, added in ((x, source), (torch.ones_like(x), torch.ones_like(source)))
    )
    return total / count if x.is_floating_point() else total // count


def _fill_by_mask(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], value: torch.Tensor, accumulate: bool = False
) -> Any:
    """The exporter lists the places of `x[mask] = value`, whose number depends on values."""
    *skipped, mask = indices
    is_fill = not accumulate and not value.ndim and all(index is None for index in skipped)
    if not is_fill or mask is None or mask.dtype is not torch.bool:
        return NotImplemented
    rest = x.ndim - len(skipped) - mask.ndim
    return torch.where(mask[(..., *[None] * rest)], value.to(x.dtype), x)


def _attention_with_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **more: Any) -> Any:
    """The exporter wants both a batch and heads."""
    rank = max(x.ndim for x in (q, k, v))
    if min(x.ndim for x in (q, k, v)) >= 4:
        return NotImplemented
    operands = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
    return _ATEN.scaled_dot_product_attention(*operands, *rest, **more)[(0,) * (4 - rank)]


def _smoothed_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """The exporter drops the smoothing."""
    require(
        not label_smoothing, "cross_entropy cannot have label_smoothing; export the model without its loss"
    )
    return NotImplemented


RESPELLINGS: dict[Any, Callable[..., Any]] = {
    _ATEN.avg_pool2d.default: partial(_pool_with_divisor, _ATEN.avg_pool2d.default, 2),
    _ATEN.avg_pool3d.default: partial(_pool_with_divisor, _ATEN.avg_pool3d.default, 3),
    _ATEN.scatter_reduce.two: _scatter_mean,
    _ATEN.index_put.default: _fill_by_mask,
    _ATEN.scaled_dot_product_attention.default: _attention_with_heads,
    _ATEN.cross_entropy_loss.default: _smoothed_loss,
}
"""Decompositions, which leave a call as it is by giving `NotImplemented`."""


def is_mistranslated(node: Node) -> bool:
    if node.target not in RESPELLINGS:
        return False
    arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with node.meta["val"].fake_mode:
        return RESPELLINGS[node.target](*arguments, **keywords) is not NotImplemented


def smooth(graph: Graph) -> None:
    """The graph must update nothing in place."""
    _fix_attention_strides(graph)
    _promote_subtrahends(graph)


def _fix_attention_strides(graph: Graph) -> None:
    """Attention's strides depend on the kernel that is chosen, and the exporter traces it with more than one."""
    for node in graph.find_nodes(op="call_function", target=_ATEN.scaled_dot_product_attention.default):
        with graph.inserting_after(node):
            dense = graph.call_function(
                _ATEN.clone.default, (node,), {"memory_format": torch.contiguous_format}
            )
        dense.meta = {**node.meta, "val": node.meta["val"].contiguous()}
        node.replace_all_uses_with(dense, lambda user, dense=dense: user is not dense)
    for node in graph.find_nodes(op="call_function", target=_ATEN.view.default):
        node.target = _ATEN.reshape.default


def _promote_subtrahends(graph: Graph) -> None:
    """The exporter fails on a float less a tensor of integers, as in `1.0 - mask`."""
    for node in graph.find_nodes(op="call_function", target=_ATEN.rsub.Scalar):
        x, dtype = node.args[0], node.meta["val"].dtype
        if x.meta["val"].dtype != dtype:
            with graph.inserting_before(node):
                cast = graph.call_function(_ATEN._to_copy.default, (x,), {"dtype": dtype})
            cast.meta = dict(node.meta)
            node.update_arg(0, cast)
