"""Constants, variables, and blocks, which are inlined."""

from functools import partial

from npusim.frontends.control import branched, unrolled
from npusim.frontends.tosa.builder import OperatorBuilder
from npusim.frontends.tosa.registry import BlockName, converts
from npusim.ir import Value


@converts("CONST", "CONST_SHAPE")
def const(b: OperatorBuilder) -> Value:
    return b.stored(b.out)


@converts("IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE")
def identity(b: OperatorBuilder, x: Value) -> Value:
    return x


@converts("VARIABLE")
def variable(b: OperatorBuilder) -> list[Value]:
    return []


@converts("COND_IF")
def cond_if(
    b: OperatorBuilder, condition: Value, *inputs: Value, then_graph: BlockName, else_graph: BlockName
) -> list[Value]:
    """If the condition depends on an input, both branches run and are costed."""
    then, otherwise = (partial(b.call, name, inputs) for name in (then_graph, else_graph))
    return branched(b, b.variables, condition, then, otherwise)


@converts("WHILE_LOOP")
def while_loop(
    b: OperatorBuilder, *inputs: Value, cond_graph: BlockName, body_graph: BlockName
) -> list[Value]:
    """It is unrolled, so the number of its steps must be known at import."""
    return unrolled(b, list(inputs), partial(b.call, cond_graph), partial(b.call, body_graph))
