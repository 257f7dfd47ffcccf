"""Subgraphs, which are inlined, and resource variables."""

from functools import partial

from npusim.frontends.control import branched, unrolled
from npusim.frontends.flatbuffer import Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import SECOND_UNION, converts
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import BOOL, I32, Value


def _values(tensors: list[Tensor]) -> list[Value]:
    return [x.value for x in tensors]


@converts("STABLEHLO_COMPOSITE", options=SECOND_UNION + 21, skips=[0])
def composite(b: OperatorBuilder, *inputs: Tensor, decomposition_subgraph_index: Int32) -> list[Value]:
    """It is replaced by its decomposition."""
    return _values(b.call(decomposition_subgraph_index, inputs))


@converts("IF", takes=(BOOL,), options=92)
def if_(
    b: OperatorBuilder,
    condition: Tensor,
    *inputs: Tensor,
    then_subgraph_index: Int32,
    else_subgraph_index: Int32,
) -> list[Value]:
    """If the condition depends on an input, both branches run and are costed."""
    return branched(
        b,
        b.variables,
        condition.value,
        lambda: _values(b.call(then_subgraph_index, inputs)),
        lambda: _values(b.call(else_subgraph_index, inputs)),
    )


@converts("WHILE", options=93)
def while_(
    b: OperatorBuilder, *inputs: Tensor, cond_subgraph_index: Int32, body_subgraph_index: Int32
) -> list[Value]:
    """It is unrolled, so the number of its steps must be known at import."""
    body = partial(b.call, body_subgraph_index)
    return _values(
        unrolled(b, list(inputs), lambda carried: _values(b.call(cond_subgraph_index, carried)), body)
    )


@converts("CALL_ONCE", options=103)
def call_once(b: OperatorBuilder, *, init_subgraph_index: Int32) -> list[Value]:
    b.call(init_subgraph_index, [])
    b.variables.restart()
    return []


@converts("VAR_HANDLE", options=111)
def var_handle(b: OperatorBuilder, *, container: str, shared_name: str) -> Value:
    return b.scalar(b.variables.number((container, shared_name), shared_name or b.out.name), I32)


@converts("READ_VARIABLE")
def read_variable(b: OperatorBuilder, resource: int) -> Value:
    return b.variables.read(resource)


@converts("ASSIGN_VARIABLE")
def assign_variable(b: OperatorBuilder, resource: int, x: Tensor) -> list[Value]:
    b.variables.write(resource, x.value)
    return []
