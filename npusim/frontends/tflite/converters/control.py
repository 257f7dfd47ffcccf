"""Subgraphs, which are inlined, and resource variables."""

from npusim.errors import NpusimError
from npusim.frontends.flatbuffer import Int32
from npusim.frontends.tflite.builder import OperatorBuilder
from npusim.frontends.tflite.registry import SECOND_UNION, converts
from npusim.frontends.tflite.tensors import Tensor
from npusim.ir import BOOL, I32, Value, require
from npusim.limits import MAX_LOOP_STEPS
from npusim.ops.layout import as_scalar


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
    holds = as_scalar(b, condition.value)
    if not b.varies(holds):
        return _values(
            b.call(then_subgraph_index if b.known(holds, "condition") else else_subgraph_index, inputs)
        )
    before = b.variables.snapshot
    sides = [_values(b.call(index, inputs)) for index in (then_subgraph_index, else_subgraph_index)]
    require(before == b.variables.snapshot, "a branch that an input chooses cannot use variables")
    pairs = list(zip(*sides, strict=True))
    require(
        all(x.type == y.type for x, y in pairs), "branches that an input chooses must give the same shapes"
    )
    return [b.select(holds, x, y) for x, y in pairs]


@converts("WHILE", options=93)
def while_(
    b: OperatorBuilder, *inputs: Tensor, cond_subgraph_index: Int32, body_subgraph_index: Int32
) -> list[Value]:
    """It is unrolled, so the number of its steps must be known at import."""
    carried = list(inputs)
    for _ in range(MAX_LOOP_STEPS + 1):
        (condition,) = b.call(cond_subgraph_index, carried)
        if not b.known(as_scalar(b, condition.value), "condition"):
            return _values(carried)
        carried = b.call(body_subgraph_index, carried)
    raise NpusimError(f"it is past the limit of {MAX_LOOP_STEPS:,} steps")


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
