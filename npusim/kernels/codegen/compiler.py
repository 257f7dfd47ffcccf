"""Turns a kernel into object code that runs without Numba. The only module that imports Numba."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import extending, types
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from npusim.kernels.isa import host

llvm.initialize_native_asmparser()  # For the spin hint and the empty assembly that pins values.

_SIGNATURE = (types.int64,) * 3


class _HostCodegen(codegen.JITCPUCodegen):  # type: ignore[misc]
    """Compiles for the CPU that the kernels were written for, whatever Numba's own settings say."""

    def _get_host_cpu_name(self) -> str:
        return host.cpu_name()

    def _get_host_cpu_features(self) -> str:
        return host.feature_flags()


_codegen = cache(_HostCodegen)


def compile_kernel(emit: Callable[..., None], entry: str) -> bytes:
    """Object code in which the symbol `entry` is what `emit(builder, arguments, chunk, scratch)` writes."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        emit(builder, *arguments)
        return context.get_dummy_value()

    generated = extending.intrinsic(
        lambda context, arguments, chunk, scratch: (types.void(*_SIGNATURE), generate)
    )

    def kernel(arguments: int, chunk: int, scratch: int) -> None:
        generated(arguments, chunk, scratch)

    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    with global_compiler_lock:
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _codegen("npusim").create_library(entry)
        library.enable_object_caching()
        body = compiler.compile_extra(*contexts, kernel, _SIGNATURE, types.void, flags, {}, library)
        library.add_ir_module(_with_c_signature(body, entry))
        _, _, (code, _) = library.serialize_using_object_code()
    return bytes(code)


def _with_c_signature(body: Any, entry: str) -> ir.Module:
    module = body.library.create_ir_module(entry)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3), entry)
    builder = ir.IRBuilder(function.append_basic_block())
    callee, convention = (
        body.target_context.declare_function(module, body.fndesc),
        body.target_context.call_conv,
    )
    convention.call_function(builder, callee, types.void, _SIGNATURE, function.args, attrs=("noinline",))
    builder.ret_void()
    return module
