"""Respells the calls of a valid program at which PyTorch's ONNX exporter stops."""

import torch
from torch.fx import Graph

_ATEN = torch.ops.aten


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
