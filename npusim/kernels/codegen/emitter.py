"""Memory and control flow for generated code, used inside Numba intrinsics.

Python runs while the kernel is being built, so a Python loop unrolls and a Python `if` chooses a
variant. `Emitter.range` and `Emitter.when` are the loop and the branch of the kernel itself:

    total = e.var(e.const(0, F32, e.lanes))
    for i in e.range(0, length, e.lanes):
        x = (source + i).load(e.lanes, count=length - i)
        total.set(x.fma(x, total))
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from llvmlite import ir

from npusim.kernels.codegen.vector import I32, I64, MASK, U8, Code, Kind, Operand, Val

if TYPE_CHECKING:
    from npusim.kernels.isa.portable import Isa

Index = Val | int
T = TypeVar("T")


class Emitter(Code):
    """Loops, branches, variables and pointers, within one call of a kernel."""

    def __init__(self, builder: Any, isa: Isa, chunk: Any, scratch: Any) -> None:
        super().__init__(builder, isa)
        self.chunk, self.scratch = Val(self, chunk, I64), Val(self, scratch, I64)

    def call_at(self, address: Val, *arguments: Val, returns: Kind | None = None) -> Any:
        """Calls a C function, such as another kernel."""
        signature = ir.FunctionType(
            returns.llvm() if returns else ir.VoidType(), [x.ir.type for x in arguments]
        )
        function = self.builder.inttoptr(address.ir, signature.as_pointer())
        result = self.builder.call(function, [x.ir for x in arguments])
        return returns and Val(self, result, returns)

    def pause(self) -> None:
        """Tells the processor that this thread is spinning."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), self.isa.spin_hint, "", [], side_effect=True)

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    def iota(self, lanes: int, kind: Kind = I32) -> Val:
        return self.vector(range(lanes), kind)

    def pointer(self, address: Val, kind: Kind) -> Ptr:
        return Ptr(self, self.builder.inttoptr(address.ir, kind.llvm().as_pointer()), kind)

    def stack(self, kind: Kind, count: int) -> Ptr:
        """Uninitialised memory that lasts for the call, aligned to a cache line."""
        slot = self._allocate(kind.llvm(), count)
        slot.align = 64
        return Ptr(self, slot, kind)

    def var(self, initial: Index) -> Var:
        """A value that may change in loops and branches. It still lives in a register."""
        value = initial if isinstance(initial, Val) else self.index(initial)
        variable = Var(value, self._allocate(value.ir.type))
        variable.set(value)
        return variable

    def _allocate(self, element: Any, count: int | None = None) -> Any:
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        slot = self.builder.alloca(element, count)
        self.builder.position_at_end(block)
        return slot

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Val]:
        """A loop of the kernel, counting upwards. Its Python body runs once, and must not break."""
        first, end = self.index(0 if stop is None else start), self.index(start if stop is None else stop)
        counter = self.var(first)
        for _ in self.while_(lambda: counter < end):
            current = counter.get()
            yield current
            counter.set(current + step)

    def while_(self, condition: Callable[[], Val]) -> Iterator[None]:
        with self.when(condition()):
            yield from self.repeat(condition)

    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        """A loop of the kernel that runs once, and then again for as long as `condition` holds."""
        builder = self.builder
        body, done = builder.append_basic_block("loop"), builder.append_basic_block("done")
        builder.branch(body)
        builder.position_at_end(body)
        yield
        builder.cbranch(condition().ir, body, done).set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(done)

    def _as_written(self) -> Any:
        """Loop metadata that stops LLVM's own unrolling and vectorising, which only cost compile time."""
        module = self.builder.module
        hints = [module.add_metadata(["llvm.loop.unroll.disable"])]
        hints.append(module.add_metadata(["llvm.loop.isvectorized", self.const(1, I32).ir]))
        node = ir.MDValue(module, hints, name=str(len(module.metadata)))
        node.operands = (_SelfReference(node), *hints)
        return node

    @contextmanager
    def when(self, condition: Val, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.ir, likely):
            yield

    def either(self, condition: Val, likely: bool | None = None) -> Iterator[bool]:
        """Both sides of a branch: the Python body runs with True, then with False."""
        with self.builder.if_else(condition.ir, likely) as sides:
            for holds, side in zip((True, False), sides):
                with side:
                    yield holds

    def switch(self, selector: Val, cases: list[int], exhaustive: bool = False) -> Iterator[int]:
        """A jump table: the Python body runs once for each case.

        Other values do nothing, or take the last case if the cases are `exhaustive`.
        """
        builder = self.builder
        done = builder.append_basic_block("done")
        table = builder.switch(selector.ir, done)
        for case in cases:
            block = builder.append_basic_block("case")
            table.add_case(selector.like(case).ir, block)
            table.default = block if exhaustive else done
            builder.position_at_end(block)
            yield case
            builder.branch(done)
        builder.position_at_end(done)

    def choose(self, selector: Val, options: Sequence[T]) -> Iterator[T]:
        """A `switch` on a position in `options`, which saves a variant where a branch is cheap."""
        for index in self.switch(selector, list(range(len(options))), exhaustive=True):
            yield options[index]


def emitter_of(value: Val) -> Emitter:
    assert isinstance(value.code, Emitter)
    return value.code


class _SelfReference:
    """LLVM wants a loop's metadata to name itself first, and llvmlite cannot hash such a cycle."""

    def __init__(self, node: Any) -> None:
        self.type = node.type
        self.get_reference = node.get_reference


class Var(Val):
    """A variable. Using it as a value reads it at that point of the kernel."""

    def __init__(self, model: Val, slot: Any) -> None:
        super().__init__(model.code, model.ir, model.kind)
        self._slot = slot

    @property
    def ir(self) -> Any:
        return self.code.builder.load(self._slot)

    def get(self) -> Val:
        """The present value, which later calls of `set` leave alone."""
        return Val(self.code, self.ir, self.kind)

    def set(self, value: Operand) -> None:
        self.code.builder.store(self.like(value).ir, self._slot)


class Ptr:
    """The address of elements of one kind. Arithmetic counts elements, and nothing need be aligned."""

    def __init__(self, emitter: Emitter, value: Any, kind: Kind) -> None:
        self.emitter = emitter
        self.ir = value
        self.kind = kind

    def __add__(self, offset: Index) -> Ptr:
        e = self.emitter
        return Ptr(e, e.builder.gep(self.ir, [e.index(offset).ir]), self.kind)

    def __getitem__(self, offset: Index) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Val) else self.emitter.const(value, self.kind))

    @property
    def address(self) -> Val:
        return Val(self.emitter, self.emitter.builder.ptrtoint(self.ir, I64.llvm()), I64)

    def cast(self, kind: Kind) -> Ptr:
        return Ptr(self.emitter, self.emitter.builder.bitcast(self.ir, kind.llvm().as_pointer()), kind)

    def _as_vector(self, lanes: int) -> Any:
        return self.emitter.builder.bitcast(self.ir, self.kind.llvm(lanes).as_pointer())

    def variable(self, lanes: int) -> Var:
        """The vector that lies here, which must be aligned."""
        return Var(self.emitter.const(0, self.kind, lanes), self._as_vector(lanes))

    def load(self, lanes: int = 1, count: Val | None = None, fill: Operand = 0) -> Val:
        """Load a vector. With `count`, only that many lanes touch memory and the rest hold `fill`."""
        e = self.emitter
        if count is None:
            return Val(e, e.builder.load(self._as_vector(lanes), align=1), self.kind)
        filled = e.const(0, self.kind, lanes).like(fill)
        result = e.var(filled)
        for whole in e.either(count >= lanes):
            if whole:
                result.set(self.load(lanes))
            elif e.isa.has_masks(self.kind):
                name, operands = f"llvm.masked.load.{filled.suffix}.p0", self._masked(lanes, count)
                result.set(Val(e, e.call(name, filled.ir.type, *operands, filled.ir), self.kind))
            else:
                spare = e.stack(self.kind, lanes)
                spare.store(filled)
                for i in e.range(count):
                    spare[i] = self[i]
                result.set(spare.load(lanes))
        return result.get()

    def store(self, value: Val, count: Val | None = None) -> None:
        """Store a scalar or a vector; with `count`, only that many of its lanes."""
        e = self.emitter
        if value.kind != self.kind:
            raise TypeError(f"cannot store {value.kind.name} as {self.kind.name}")
        if count is None:
            e.builder.store(value.ir, self._as_vector(value.lanes), align=1)
            return
        for whole in e.either(count >= value.lanes, likely=True):
            if whole:
                self.store(value)
            elif e.isa.has_masks(self.kind):
                name = f"llvm.masked.store.{value.suffix}.p0"
                e.call(name, ir.VoidType(), value.ir, *self._masked(value.lanes, count))
            else:
                spare = e.stack(self.kind, value.lanes)
                spare.store(value)
                for i in e.range(count):
                    self[i] = spare[i]

    def _masked(self, lanes: int, count: Val) -> tuple[Any, Any, Any]:
        e = self.emitter
        return self._as_vector(lanes), e.const(1, I32).ir, (e.iota(lanes) < count.max(0).to(I32)).ir

    def opaque(self) -> Ptr:
        """The same memory, whose contents LLVM may no longer move into registers."""
        builder = self.emitter.builder
        builder.asm(ir.FunctionType(ir.VoidType(), [self.ir.type]), "", "r", [self.ir], True)
        return self

    def touch(self) -> None:
        """Load this element, only to wait until its line is in the cache."""
        self.emitter.builder.load_atomic(self.ir, "monotonic", self.kind.bits // 8)

    def acquire(self) -> Val:
        """Reads a word, and sees all that its writer wrote before it."""
        return Val(self.emitter, self.emitter.builder.load_atomic(self.ir, "acquire", 8), self.kind)

    def release(self, value: Val) -> None:
        """Writes a word, after all earlier writes."""
        self.emitter.builder.store_atomic(value.ir, self.ir, "release", 8)

    def increase(self, amount: Val) -> None:
        self.emitter.builder.atomic_rmw("add", self.ir, amount.ir, "acq_rel")

    def exchange(self, old: Val, new: Val) -> Val:
        """Stores `new` if the word still holds `old`, and gives whether it did."""
        outcome = self.emitter.builder.cmpxchg(self.ir, old.ir, new.ir, "acq_rel", "acquire")
        return Val(self.emitter, self.emitter.builder.extract_value(outcome, 1), MASK)

    def prefetch(self) -> None:
        """Start to bring this line into the cache. Any address is safe."""
        e = self.emitter
        read, keep, data = (e.const(flag, I32).ir for flag in (0, 3, 1))
        e.call("llvm.prefetch.p0", ir.VoidType(), self.cast(U8).ir, read, keep, data)
