"""Checks tensors that a board or another simulator has dumped: each op on the board's own inputs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.ir import BF16, F16, F32, I8, U8, Array, Data, DType, Op, Value, walk
from npusim.ir.traits import is_product
from npusim.ir.walk import cone
from npusim.ops.bounds import real, roundoff
from npusim.ops.reference import evaluate_op, round_to
from npusim.verify.budgets import Budget, Budgets, enough
from npusim.verify.findings import MAX_FAULTS
from npusim.verify.graphs import Flat, computing, run, varying
from npusim.verify.layouts import readings
from npusim.verify.measure import distances, relative_error, rms, sketch, worst_place
from npusim.verify.params import QuantParams, is_code, operand_params, stated_params
from npusim.verify.sampled import MARGIN, Sampler, Spread, gaps, typical
from npusim.verify.verdict import Fault, Layer

Dump = Mapping[str, Array | bytes]
"""Tensors by name. Bytes are the contents of a raw file, whose type follows from its length."""

PROBE = "the dump's own inputs"
_MAX_SUSPECTS = 12  # ops before a wrong tensor that are tried as its cause
_TELLING = 256  # distinct values that must all fit a half type to show that the board computes in it


def _plain(name: str) -> str:
    """A name as it survives being made a file's."""
    return re.sub(r"[\W_]+", "_", name.removesuffix(":0")).strip("_").lower()


def dumped_values(flat: Flat, dump: Dump) -> tuple[dict[Value, tuple[str, Array]], list[str]]:
    """The name and the array for each value that was dumped, and the names that the model does not have."""
    graph, varies = flat.graph, varying(flat.graph)
    names = {node: op.results[0] for op in graph.ops for node in op.sources if op.results[0] in varies}
    names |= {x.name: x for op in graph.ops for x in op.results if x in varies} | {
        **graph.outputs,
        **graph.inputs,
    }
    # A tensor that is held in another order of axes has that order after its name.
    names = {re.sub(r":\d{3,5}$", "", name): x for name, x in names.items()} | names
    plain = {_plain(name): x for name, x in names.items()}
    found, strangers = {}, []
    for name, data in dump.items():
        # Tools often number their files.
        x = names.get(name) or plain.get(_plain(name)) or plain.get(re.sub(r"^\d+_", "", _plain(name)))
        if x is None:
            strangers.append(name)
            continue
        array = _from_bytes(name, data, x) if isinstance(data, bytes) else np.asarray(data)
        if array.dtype.kind not in "biuf" and array.dtype != BF16.numpy:
            raise NpusimError(f"the dump holds {array.dtype} for '{name}'; save it as floats or integers")
        if not any(readings(array, x.shape)):
            raise NpusimError(
                f"'{name}' has the shape {list(array.shape)} in the dump, but is {x.type} in the model"
            )
        found[_holder(x, array, flat)] = name, array
    if not found:
        hint = suggest(strangers[0], names) if strangers else "it is empty"
        raise NpusimError(f"no tensor of the dump has the name of one in the model; {hint}")
    return found, strangers


def _from_bytes(name: str, data: bytes, x: Value) -> Array:
    for dtype in (F32 if x.type.quantised else x.dtype, F32, F16, I8):
        if len(data) == x.type.size * dtype.numpy.itemsize:
            return np.frombuffer(data, dtype.numpy)
    raise NpusimError(f"'{name}' has {len(data):,} bytes, which do not make a {x.type}; save it as .npy")


def _holder(x: Value, array: Array, flat: Flat) -> Value:
    """A board has only the codes of a quantised tensor, and may dump them under the name of its floats."""
    if not x.type.is_float:
        return x
    whole = array.dtype.kind in "iu"
    if whole and x.producer and x.producer.kind == "dequantize_linear":
        return x.producer.operands[0]
    for op in flat.graph.users.get(x, ()):
        params = stated_params(op.results[0], flat.graph) if op.kind == "quantize_linear" else None
        if params and not params.scale.ndim and x.producer and (whole or _lies_on(array, params)):
            return op.result
    return x


def _lies_on(array: Array, params: QuantParams) -> bool:
    values = array.astype(float)
    return bool(
        np.unique(values).size > 2 and (np.abs(params.rounded(values) - values) < params.scale / 64).all()
    )


def _precision(arrays: Sequence[Array]) -> DType:
    """The float type in which the board has held its results, also if it has widened them for the dump."""
    floats = [x for x in arrays if x.dtype.kind not in "biu"]
    if half := next((dtype for dtype in (BF16, F16) for x in floats if x.dtype == dtype.numpy), None):
        return half
    samples = np.unique(np.concatenate([np.zeros(1), *map(sketch, floats)]))
    fitting = (x for x in (BF16, F16) if np.array_equal(samples, round_to(samples, x), equal_nan=True))
    return next(fitting, F32) if samples.size > _TELLING else F32


@dataclass(frozen=True, eq=False)
class _Span:
    """A value, and the ops that have made it since the last tensors of the dump."""

    spread: Spread | None
    """None if it depends on an input that is not known."""
    ops: frozenset[Op] = frozenset()


@dataclass
class DumpCheck:
    flat: Flat
    budgets: Budgets
    faults: list[Fault] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self, dump: Dump, inputs: Mapping[str, Data]) -> None:
        """`inputs` are those that the user gave beside the dump."""
        graph = self.flat.graph
        self._dumped, strangers = dumped_values(self.flat, dump)
        self._sampler = Sampler(_precision([array for x, (_, array) in self._dumped.items() if x.producer]))
        # Only the first op can show which layout a flat input has.
        layouts = dict.fromkeys(
            name for x in graph.inputs.values() if x in self._dumped for name, _ in self._readings(x)
        )
        fitting = (
            x
            for x in layouts
            if layouts.keys() - {x} and self._walk(inputs, x, first_only=True) and not self.faults
        )
        given = self._walk(inputs, next(fitting, ""))
        missing = ", ".join(name for name, x in graph.inputs.items() if given[x].spread is None)
        if not self.layers:
            needs = f"the inputs {missing}, in the dump or with --input" if missing else "the result of an op"
            raise NpusimError(f"nothing in the dump can be checked; it needs {needs}")
        if missing:
            self.notes.append(f"what follows directly from {missing} is not checked; give it with --input")
        if strangers:
            self.notes.append(
                f"{len(strangers):,} tensors of the dump are not in the model, such as '{strangers[0]}'"
            )
        if self._sampler.precision is not F32:
            self.notes.append(
                f"the dump holds {self._sampler.precision} values, so every op may round to that"
            )

    def _walk(self, inputs: Mapping[str, Data], layout: str, first_only: bool = False) -> dict[Value, _Span]:
        """Checks the tensors in order, and gives what is known of the inputs."""
        self._cleared, self._blamed, self._layout = set[Op](), set[Op](), layout
        self._taken: dict[Value, Callable[[], Data]] = {}  # read again only for a fault, to save memory
        self.faults, self.layers, graph = [], [], self.flat.graph
        given = {x: self._input(x, inputs.get(name)) for name, x in graph.inputs.items()}
        for _ in walk.stream(graph, given, self._step, lambda x: _Span(Spread.of_constant(x))):
            if len(self.faults) >= MAX_FAULTS or (first_only and self.layers):
                break
        return given

    def _input(self, x: Value, given: Data | None) -> _Span:
        data = self._likeliest(x)[0][1] if given is None and x in self._dumped else given
        if data is None:
            return _Span(None)
        self._taken[x] = lambda: data
        return _Span(Spread.exactly(data))

    def _likeliest(self, x: Value) -> list[tuple[str, Array]]:
        return sorted(self._readings(x), key=lambda option: option[0] != self._layout)

    def _step(self, op: Op, operands: list[_Span]) -> Sequence[_Span]:
        spreads = [x.spread for x in operands if x.spread]
        known = len(spreads) == len(operands)
        results = self._sampler(op, spreads) if known else [None] * len(op.results)
        ops = frozenset([op]).union(*(x.ops for x in operands)) - self._cleared
        return [
            self._checked(x, spread, ops | {op})
            if x in self._dumped
            else _Span(spread and self._loosened(x, spread), ops)
            for x, spread in zip(op.results, results)
        ]

    def _params(self, x: Value) -> QuantParams | None:
        if x.producer and x.producer.kind == "dequantize_linear":
            return operand_params(*x.producer.operands)
        return stated_params(x, self.flat.graph) if is_code(x) else None

    def _allowed(self, x: Value, want: Array, budget: Budget) -> Array:
        params = self._params(x)
        step = np.abs(params.scale) if params else np.array(float(is_code(x)))
        return budget.allowed(want * step, step) / step if is_code(x) else budget.allowed(want, step)

    def _loosened(self, x: Value, spread: Spread) -> Spread:
        """With the error that its op is allowed, which the ops after it will carry on."""
        assert x.producer is not None
        if (budget := self.budgets.of([x.producer])) == Budget() or not (x.type.is_float or is_code(x)):
            return spread
        allowed, rng = self._allowed(x, real(spread.centre), budget), self._sampler.rng
        if is_code(x):
            moves = (np.rint(allowed * rng.uniform(-1, 1, x.shape)).astype(int) for _ in spread.draws)
            return Spread(
                spread.centre,
                [np.clip(y + move, *x.dtype.range) for y, move in zip(spread.draws, moves)],
                True,
            )
        moves = (allowed * rng.uniform(-4, 4, x.shape) / MARGIN for _ in spread.draws)
        return replace(spread, draws=[real(y) + move for y, move in zip(spread.draws, moves)])

    def _readings(self, x: Value) -> Iterator[tuple[str, Array]]:
        """The dumped tensor as the reference holds the value, in each layout that it could have."""
        name, array = self._dumped[x]
        whole, params = array.dtype.kind in "iu", self._params(x)
        if whole and x.type.is_float:
            raise NpusimError(
                f"'{name}' is {array.dtype} in the dump, but {x.dtype} in the model; "
                "give the quantised model that the board ran"
            )
        for layout, data in readings(array, x.shape):
            values = data.astype(np.int64 if whole else np.float64)
            if x.type.is_float or x.type.quantised:
                yield layout, values
            elif params and not whole and (_lies_on(values, params) or (values != np.rint(values)).any()):
                yield layout, np.rint(params.steps(values)).astype(np.int64)
            elif {array.dtype, x.dtype.numpy} == {I8.numpy, U8.numpy}:  # the same codes, 128 apart
                yield layout, values + (x.dtype.range[0] - np.iinfo(array.dtype).min)
            else:
                yield layout, np.nan_to_num(values).astype(np.int64 if x.dtype.is_integer else bool)

    def _checked(self, x: Value, spread: Spread | None, ops: frozenset[Op]) -> _Span:
        options = self._likeliest(x)
        if spread is None:
            return _Span(None) if x.type.quantised else self._take(x, *options[0])
        assert x.producer is not None
        want, unit = real(spread.centre), roundoff(self._sampler.held_in(x))[0]
        apart = [float(distances(sketch(got), sketch(want))) for _, got in options]
        # A wrong tensor resembles nothing, and keeps the layout of those before it.
        layout, got = options[0 if apart[0] <= 2 * min(apart) else int(np.argmin(apart))]
        self._layout = layout if options[1:] else self._layout
        allowed = self._allowed(x, want, self.budgets.of(ops))
        excess = spread.excess(got, unit, allowed)
        if not got.any() and np.any(np.abs(want) > 2 * spread.deviation() + allowed + 2.0**-24):
            excess = np.maximum(excess, gaps(got, want))  # however wide the tolerance, these are no results
        owner = self.flat.owners[x.producer]
        self.layers.append(
            Layer(owner.name, owner.label, self.flat.sources([x.producer]), relative_error(got, want))
        )
        if not excess.any():
            self._cleared |= ops
        elif self._blamed.isdisjoint(ops):
            self._blamed |= ops
            self.faults.append(self._fault(x, ops, got, want, excess))
        return _Span(spread) if x.type.quantised else self._take(x, layout, got)

    def _take(self, x: Value, layout: str, data: Array) -> _Span:
        self._taken[x] = lambda: dict(self._readings(x))[layout]
        return _Span(Spread.exactly(data))

    def _likeliest_op(self, x: Value, ops: list[Op], got: Array) -> Op:
        """The one whose wrong gain or offset best explains a tensor. If none does, the first product."""
        piece = cone([x], self._taken, x)
        held = {cut: self._taken[cut]() for cut in piece.inputs.values()}
        want = real(run(piece, held)[0]).astype(float)
        residual = np.nan_to_num(got - want, posinf=0, neginf=0).ravel()

        def effect(suspect: Op, change: Callable[[Array], Array]) -> Array:
            def step(op: Op, operands: Sequence[Data]) -> Sequence[Data]:
                first, *others = evaluate_op(op, operands)
                return change(real(first)).astype(real(first).dtype) if op is suspect else first, *others

            return np.ravel(np.nan_to_num(real(run(piece, held, step)[0]) - want, posinf=0, neginf=0))

        def unexplained(op: Op) -> float:
            size = min(max(rms(residual) / (rms(want) or 1), 2.0**-12), 1 / 8)
            changes = (lambda y: y * (1 + size), lambda y: y + size * typical(y))
            effects = np.stack([effect(op, change) for change in changes], axis=1)
            return rms(residual - effects @ np.linalg.lstsq(effects, residual)[0]) / (rms(residual) or 1)

        scores = {op: unexplained(op) for op in ops[-_MAX_SUSPECTS:] if op.results[0].type.is_float}
        least = min(scores.values(), default=1)
        alike = [op for op, score in scores.items() if score <= least + 0.01] if least < 0.5 else ops
        return max(alike, key=is_product)

    def _fault(self, x: Value, span: frozenset[Op], got: Array, want: Array, excess: Array) -> Fault:
        ops = sorted(span, key=lambda op: self.flat.positions[op.results[0]])
        doers = computing(ops) or ops
        nodes, at, error = self.flat.sources(doers), worst_place(excess), relative_error(got, want)
        main = self._likeliest_op(x, doers, got) if nodes[1:] else doers[0]
        reason = (
            f"{np.count_nonzero(excess):,} of {got.size:,} values of '{self._dumped[x][0]}' lie outside their "
            f"bound: {list(at)} is {got[at]:.8g} and should be {want[at]:.8g}"
        )
        if nodes[1:]:
            reason += f". The dump has no tensor between {', '.join(nodes)}, so the fault is in one of these"
        params, worst = self._params(x), float(gaps(got, want).max())
        amount = enough(
            round(worst / float(np.abs(params.scale).min()), 2) if params and not is_code(x) else worst,
            bool(params) or is_code(x),
        )
        return Fault(
            stage="dump",
            op=main.name,
            kind=main.label,
            sources=nodes,
            ops=[op.name for op in ops],
            reason=reason,
            probe=PROBE,
            isolated=error,
            accumulated=error,
            allowance=amount and f"{(*self.flat.sources([main]), main.name)[0]}={amount}",
        )
