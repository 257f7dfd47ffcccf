"""The decorators that kernels are written with. Each waits for first use before it compiles.

    @kernel
    def scale(chunk: int, scratch: int, x: int, length: int, factor: float) -> None:
        for i in range(length):
            as_f32(x)[chunk * length + i] *= factor

Every kernel has the C signature `void(int64 *arguments, int64 chunk, int64 scratch)`. Its parameters
after the first two are read from `arguments`, one word each: an `int` is a count or an address, and a
`float` is a float32 in the low half. `scratch` is the address of memory private to the calling thread.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast, overload

import llvmlite.binding as llvm

from npusim.kernels import cache, host

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]

ENTRY = "npusim_kernel"

_loading = threading.RLock()
_families: list[Callable[[], Iterator["Kernel"]]] = []


class Kernel:
    """A function with the common C signature."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.name = function.__name__
        code = function.__code__
        self.parameters: dict[str, type] = {
            name: float if function.__annotations__[name] in (float, "float") else int
            for name in code.co_varnames[2 : code.co_argcount]
        }
        self._address = 0

    @property
    def address(self) -> int:
        """Where the machine code starts. The first use loads it from disk, or else compiles it."""
        with _loading:
            if not self._address:
                self._engine = _link(self._object_code())
                self._address = self._engine.get_function_address(ENTRY)
        return self._address

    def _object_code(self) -> bytes:
        key = cache.key(self.name, Path(self.function.__code__.co_filename))
        code = cache.read(key)
        if code is None:
            from npusim.kernels import compiler

            code = compiler.compile_kernel(self.function, list(self.parameters.values()), ENTRY)
            cache.write(key, code)
        return code


def kernel(function: Callable[..., None]) -> Kernel:
    made = Kernel(function)
    if "<locals>" not in function.__qualname__:  # A nested kernel is listed by its `variants`.
        _families.append(lambda: iter([made]))
    return made


def variants(
    where: Callable[..., bool] | None = None, **choices: Sequence[Hashable]
) -> Callable[[Callable[P, Kernel]], Callable[P, Kernel]]:
    """Marks a function that builds one kernel for each combination of `choices` that `where` accepts.

    The choices are closed, so that `npusim warm` can compile them all.
    """

    def decorate(build: Callable[P, Kernel]) -> Callable[P, Kernel]:
        names = build.__code__.co_varnames[: build.__code__.co_argcount]
        every = itertools.product(*(choices[name] for name in names))
        built: dict[tuple[Any, ...], Kernel | None] = {
            choice: None for choice in every if where is None or where(**dict(zip(names, choice)))
        }

        @wraps(build)
        def select(*args: Any, **named: Any) -> Kernel:
            choice = (*args, *(named[name] for name in names[len(args) :]))
            if (made := built[choice]) is None:
                made = cast(Function, build)(*choice)
                made.name = f"{build.__name__}({', '.join(map(str, choice))})"
                built[choice] = made
            return made

        _families.append(lambda: (select(*choice) for choice in built))
        return select

    return decorate


def all_kernels() -> list[Kernel]:
    """Every kernel and variant of the modules imported so far."""
    return [made for family in _families for made in family()]


class _Callee:
    """Stands for a Numba object, which is made when Numba first asks for its type."""

    def __init__(self, function: Function, maker: str, *options: Any) -> None:
        self._function, self._maker, self._options = function, maker, options

    @cached_property
    def _numba_type_(self) -> Any:
        from npusim.kernels import compiler

        # Kept, since Numba's types refer to it only weakly.
        self._made = getattr(compiler, self._maker)(self._function, *self._options)
        return compiler.type_of(self._made)

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self._function.__name__} can only be called from a kernel")


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """A Numba function for kernels to call."""
    return cast(Callable[P, R], _Callee(function, "make_helper"))


@overload
def intrinsic(emit: Function, /) -> Function: ...
@overload
def intrinsic(*, returns: type | str) -> Callable[[Function], Function]: ...
def intrinsic(emit: Function | None = None, /, *, returns: type | str | None = None) -> Function:
    """Code that `emit(builder, *arguments)` writes in LLVM IR, in place of each call.

    Integers arrive as i64 and floats as f32. `returns` is `int`, `float`, or a NumPy type name for a
    pointer to that type.
    """
    if emit is None:
        return lambda emit: _Callee(emit, "make_intrinsic", returns)
    return _Callee(emit, "make_intrinsic", None)


def _link(code: bytes) -> Any:
    """An engine that holds `code`. Each kernel has its own, so that their symbols cannot clash."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(host.triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
