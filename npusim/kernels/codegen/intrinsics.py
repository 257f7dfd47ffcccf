"""What the driver needs beyond plain Numba: raw words, atomics, indirect calls, waiting and a clock."""

from llvmlite import ir

from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.jit import emit_call, intrinsic
from npusim.kernels.codegen.vector import I64, U8, Val
from npusim.kernels.isa import current_isa, host

_WORD = ir.IntType(64)
_I32 = ir.IntType(32)


def _cell(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, _WORD.as_pointer())


as_i64 = intrinsic(returns="pointer")(_cell)
call = intrinsic(emit_call)


@intrinsic(returns="word")
def acquire(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Reads a word, and sees all that its writer wrote before it."""
    return builder.load_atomic(_cell(builder, address), "acquire", 8)


@intrinsic
def release(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Writes a word, after all earlier writes."""
    builder.store_atomic(value, _cell(builder, address), "release", 8)


@intrinsic
def increase(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> None:
    builder.atomic_rmw("add", _cell(builder, address), amount, "acq_rel")


@intrinsic(returns="word")
def replace(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """Stores `new` if the word still holds `old`. Returns 1 if it did."""
    outcome = builder.cmpxchg(_cell(builder, address), old, new, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(outcome, 1), _WORD)


@intrinsic
def pause(builder: ir.IRBuilder) -> None:
    """Tells a processor that has such a hint that this thread is spinning."""
    if host.triple().startswith("x86"):
        builder.asm(ir.FunctionType(ir.VoidType(), []), "pause", "", [], side_effect=True)
    elif host.triple().startswith(("aarch64", "arm64")):
        builder.asm(ir.FunctionType(ir.VoidType(), []), "isb", "", [], side_effect=True)


@intrinsic
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    e = Emitter(builder, current_isa())
    e.pointer(Val(e, address, I64), U8).prefetch()


@intrinsic
def give_way(builder: ir.IRBuilder, function: ir.Value) -> None:
    """Calls the system's function that offers this core to another thread."""
    builder.call(builder.inttoptr(function, ir.FunctionType(_I32, []).as_pointer()), [])


@intrinsic(returns="word")
def now(builder: ir.IRBuilder, function: ir.Value) -> ir.Value:
    """Nanoseconds from CPython's monotonic clock, which needs no GIL.

    Up to 3.12 the function returns the time. From 3.13 it stores the time and returns 0.
    """
    with builder.goto_entry_block():
        cell = builder.alloca(_WORD)
    builder.store(_WORD(0), cell)
    returned = builder.call(
        builder.inttoptr(function, ir.FunctionType(_WORD, [cell.type]).as_pointer()), [cell]
    )
    stored = builder.load(cell)
    return builder.select(builder.icmp_signed("!=", stored, _WORD(0)), stored, returned)
