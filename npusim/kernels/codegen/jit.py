"""The decorators that kernels are written with. Each waits for first use before it compiles.

A kernel is one Numba intrinsic, which a Python function writes through an `Emitter`:

    @emitted
    def scale(e: Emitter, x: Val, factor: Float) -> None:
        line = e.pointer(x, F32) + e.chunk * 16
        line.store(line.load(16) * factor)

All have the C signature `void(int64 *arguments, int64 chunk, int64 scratch)`. Each parameter is one word of
`arguments`: a count, an address, or a float32 in the low half. One that is annotated with a NamedTuple takes a
word for each field. `scratch` is the address of memory private to the calling thread.
"""

import ctypes
import functools
import inspect
import itertools
import struct
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, wraps
from typing import Annotated, Any, ParamSpec, TypeAlias, cast, get_type_hints

import llvmlite.binding as llvm

from npusim.forking import delaying_forks
from npusim.kernels.codegen import cache
from npusim.kernels.codegen.emitter import Emitter
from npusim.kernels.codegen.vector import F32, I32, I64, Val
from npusim.kernels.isa import current_isa, host

P = ParamSpec("P")
Function = Callable[..., Any]
Float: TypeAlias = Annotated[Val, "f32"]

_ENTRY = "npusim_kernel"
C_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

_families: list[Callable[[], Iterator["Kernel"]]] = []
_loading = threading.RLock()


class Kernel:
    """A function with the common C signature."""

    def __init__(self, function: Function) -> None:
        self.name = function.__name__
        self._function, self._address = function, 0
        if "<locals>" not in function.__qualname__:  # A nested kernel is listed by its `variants`.
            _families.append(lambda: iter([self]))

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        declared = list(inspect.signature(self._function, eval_str=True).parameters.values())
        return {parameter.name: parameter.annotation for parameter in declared[1:]}

    def pack(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Named arguments in the order and form in which the kernel reads them."""
        if arguments.keys() != self._parameters.keys():
            raise TypeError(f"{self.name} takes {list(self._parameters)}, not {list(arguments)}")
        return [word for name, kind in self._parameters.items() for word in _pack(arguments[name], kind)]

    @property
    def address(self) -> int:
        """Where the machine code starts. The first use loads it from disk, or else compiles it."""
        if not self._address:
            with delaying_forks(), _loading:
                if not self._address:
                    self._engine = _link(self.object_code())
                    self._address = self._engine.get_function_address(_ENTRY)
        return self._address

    @property
    def entry(self) -> Callable[[Any, int, int], None]:
        """The machine code as a Python function, which releases the GIL."""
        return C_SIGNATURE(self.address)

    def run(self, chunks: int, scratch: int = 0, **arguments: Any) -> None:
        """Runs every chunk now, on this thread, with `scratch` bytes to work in."""
        words = self.pack(arguments)
        packed = struct.pack(f"{len(words)}q", *words)
        memory = ctypes.create_string_buffer(scratch + 128)
        entry = self.entry
        for chunk in range(chunks):
            entry(packed, chunk, ctypes.addressof(memory) + 63 & -64)

    @cached_property
    def key(self) -> str:
        return cache.key(self.name, self._function.__code__.co_filename)

    def object_code(self) -> bytes:
        code = cache.read(self.key)
        if code is None:
            from npusim.kernels.codegen import compiler

            code = compiler.compile_kernel(self._emit, _ENTRY)
            cache.write(self.key, code)
        return code

    def _emit(self, builder: Any, arguments: Any, chunk: Any, scratch: Any) -> None:
        e = Emitter(builder, current_isa(), chunk, scratch)
        table = e.pointer(Val(e, arguments, I64), I64)
        words = (table[index] for index in itertools.count())
        values = [_unpack(words, kind) for kind in self._parameters.values()]
        self._function(e, *values)


@lru_cache
def _fields(kind: Any) -> list[Any] | None:
    is_tuple = isinstance(kind, type) and issubclass(kind, tuple)
    return list(get_type_hints(kind, include_extras=True).values()) if is_tuple else None


def _pack(value: Any, kind: Any) -> list[Any]:
    if fields := _fields(kind):
        return [word for item, field in zip(value, fields, strict=True) for word in _pack(item, field)]
    return [int.from_bytes(ctypes.c_float(value), sys.byteorder) if kind is Float else value]


def _unpack(words: Iterator[Val], kind: Any) -> Any:
    if fields := _fields(kind):
        return kind(*(_unpack(words, field) for field in fields))
    return next(words).to(I32).bitcast(F32) if kind is Float else next(words)


emitted = Kernel


def variants(
    where: Callable[..., bool] | None = None, **choices: Sequence[Hashable] | Callable[[], Sequence[Hashable]]
) -> Callable[[Callable[P, Kernel]], Callable[P, Kernel]]:
    """Marks a function that builds one kernel for each combination of `choices` that `where` accepts.

    The choices are closed, so that `npusim warm` can compile them all. A table that grows is given by a function.
    """

    def decorate(build: Callable[P, Kernel]) -> Callable[P, Kernel]:
        names = build.__code__.co_varnames[: build.__code__.co_argcount]

        def listed() -> Iterator[tuple[Any, ...]]:
            every = itertools.product(*(x() if callable(x) else x for x in map(choices.__getitem__, names)))
            return (choice for choice in every if where is None or where(**dict(zip(names, choice))))

        @functools.cache
        def make(*choice: Any) -> Kernel:
            if choice not in listed():
                raise KeyError(choice)
            made: Kernel = cast(Function, build)(*choice)
            made.name = f"{build.__name__}({', '.join(map(str, choice))})"
            return made

        _families.append(lambda: (make(*choice) for choice in listed()))
        return wraps(build)(lambda *args, **named: make(*args, *(named[name] for name in names[len(args) :])))

    return decorate


def all_kernels() -> list[Kernel]:
    """Every kernel and variant that this host may run, of the modules imported so far."""
    return [made for family in _families for made in family()]


def _link(code: bytes) -> Any:
    """An engine that holds `code`. Each kernel has its own, so that their symbols cannot clash."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(host.triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
