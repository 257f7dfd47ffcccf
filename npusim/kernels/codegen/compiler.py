"""Turns a kernel into object code that runs without Numba. The only module that imports Numba."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import extending, types
from numba.core import codegen, compiler, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from npusim.kernels.isa import host

llvm.initialize_native_asmparser()  # For the spin hint and the empty assembly that pins values.

Function = Callable[..., Any]

_RESULTS = {None: types.void, "word": types.int64, "pointer": types.CPointer(types.int64)}
_WORD = ir.IntType(64)


class _HostCodegen(codegen.JITCPUCodegen):  # type: ignore[misc]
    """Compiles for the CPU that the kernels were written for, whatever Numba's own settings say."""

    def _get_host_cpu_name(self) -> str:
        return host.cpu_name()

    def _get_host_cpu_features(self) -> str:
        return host.feature_flags()


@cache
def _codegen() -> Any:
    return _HostCodegen("npusim")


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """`NUMBA_DISABLE_JIT` is for debugging a user's own functions. Kernels cannot run as Python."""
    config.reload_config()
    disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        yield
    finally:
        config.DISABLE_JIT = disabled


def compile_emitter(emit: Function, entry: str) -> bytes:
    """Object code in which the symbol `entry` is what `emit(builder, arguments, chunk, scratch)` writes."""
    generated = make_intrinsic(emit, None)

    def body(arguments: int, chunk: int, scratch: int) -> None:
        generated(arguments, chunk, scratch)

    return compile_function(body, None, entry)


def compile_function(function: Function, words: int | None, entry: str) -> bytes:
    """Object code in which the symbol `entry` has the common C signature and calls `function`.

    It is called with the chunk, the scratch and that many `words` of arguments, or else as `entry` was.
    """
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    signature = (types.int64,) * (3 if words is None else 2 + words)
    with global_compiler_lock, _jit_enabled():
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _codegen().create_library(function.__name__)
        library.enable_object_caching()
        body = compiler.compile_extra(typing, target, function, signature, types.void, flags, {}, library)
        library.add_ir_module(_entry_module(body, words, entry))
        _, _, (code, _) = library.serialize_using_object_code()
    return bytes(code)


def _entry_module(body: Any, words: int | None, entry: str) -> ir.Module:
    module = body.library.create_ir_module(entry)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * 3), entry)
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = list(function.args)
    if words is not None:
        table = builder.inttoptr(arguments.pop(0), _WORD.as_pointer())
        arguments += [builder.load(builder.gep(table, [_WORD(index)])) for index in range(words)]
    callee = body.target_context.declare_function(module, body.fndesc)
    convention = body.target_context.call_conv
    convention.call_function(builder, callee, types.void, body.signature.args, arguments, attrs=("noinline",))
    builder.ret_void()
    return module


def type_of(callee: Any) -> Any:
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(callee)


def make_helper(function: Function) -> Any:
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    # Without a signature, Numba compiles the helper again for each literal that it is called with.
    signature = [(types.int64,) * function.__code__.co_argcount]
    return numba.njit(signature, error_model="numpy", **options)(function)


def make_intrinsic(emit: Function, returns: str | None) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if returns is None else value

    def type_call(context: Any, *arguments: Any) -> Any:
        return _RESULTS[returns](*[types.int64] * len(arguments)), generate

    # Numba binds a call's arguments by this signature, in which the builder stands for the context.
    type_call.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    type_call.__name__ = emit.__name__
    return extending.intrinsic(type_call)
