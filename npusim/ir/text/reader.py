"""From parsed statements to a checked graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from npusim.errors import NpusimError, suggest
from npusim.files import read_text
from npusim.ir.attributes import require
from npusim.ir.builder import Builder
from npusim.ir.graph import Graph, Value
from npusim.ir.recipes import Held
from npusim.ir.registry import definitions
from npusim.ir.text.dense import dense_array, dense_recipe
from npusim.ir.text.printer import spell_type
from npusim.ir.text.spelling import VERSION
from npusim.ir.text.syntax import Parser
from npusim.ir.text.tree import Dense, Statement, Symbol, Type
from npusim.ir.text.types import groupwise_format, tensor_type
from npusim.ir.text.weights import WeightsFile
from npusim.ir.types import Array, Extent, TensorType
from npusim.ir.verifier import verify_interface
from npusim.limits import MAX_NESTING, MAX_NODES


def load_text(path: str | Path) -> Graph:
    """Reads `x.mlir`, with its weights in `x.safetensors`."""
    return from_text(read_text(path), Path(path).with_suffix(".safetensors"), str(path))


def from_text(text: str, weights: Path | None = None, where: str = "<text>") -> Graph:
    parser = Parser(text, where)
    return from_module(parser, parser.file(), weights)


def from_module(parser: Parser, module: Statement, weights: Path | None) -> Graph:
    return _Reader(parser, WeightsFile(weights)).module(module)


class _Reader:
    def __init__(self, parser: Parser, weights: WeightsFile) -> None:
        self.parser, self.weights = parser, weights
        self.functions: dict[str, Statement] = {}
        self.graphs: dict[str, Graph] = {}
        self.sizes: dict[Graph, int] = {}  # ops, with bodies inlined
        self.depths: dict[Graph, int] = {}
        self.calling: list[str] = []
        self.known_types: dict[int, TensorType] = {}  # by where each is first written

    @contextmanager
    def at(self, place: Statement | Type) -> Iterator[None]:
        try:
            yield
        except NpusimError as error:
            self.parser.fail(place.offset, str(error))

    def types(self, written: Iterable[Type]) -> list[TensorType]:
        for type in (written := list(written)):
            if type.offset not in self.known_types:
                with self.at(type):
                    self.known_types[type.offset] = tensor_type(type)
        return [self.known_types[type.offset] for type in written]

    def module(self, module: Statement) -> Graph:
        with self.at(module):
            version = module.attrs.get("npusim.version")
            require(type(version) is int, f"expected the module attribute {{npusim.version = {VERSION}}}")
            require(
                version == VERSION,
                f"the IR has version {version}, and this npusim reads {VERSION}; upgrade it",
            )
        for function in module.body:
            with self.at(function):
                name = function.attrs.get("sym_name")
                require(
                    function.kind == "func.func" and type(name) is str, 'expected "func.func" with a sym_name'
                )
                require(name not in self.functions, f"there are two functions named {name!r}")
            self.functions[str(name)] = function
        return self.function("main", module)

    def function(self, name: str, caller: Statement) -> Graph:
        if name not in self.graphs:
            with self.at(caller):
                require(name in self.functions, f"expected a function named '{name}'")
                require(name not in self.calling, f"the function '{name}' calls itself")
                require(len(self.calling) < MAX_NESTING, f"calls nest past the limit of {MAX_NESTING} levels")
            self.calling.append(name)
            self.graphs[name] = self._graph(self.functions[name])
            self.calling.pop()
        return self.graphs[name]

    def _graph(self, function: Statement) -> Graph:
        b, values = Builder(), dict[str, Value]()
        with self.at(function):
            require(function.body and function.body[-1].kind == "func.return", 'expected "func.return" last')
        arguments = [name for name, _ in function.regions[0].arguments]
        taken = self.types(type for _, type in function.regions[0].arguments)
        with self.at(function):
            for name, local, type in zip(_names(function, "inputs", arguments), arguments, taken):
                _define(values, local, b.input(name, type.shape, type.element))
        *statements, ending = function.body
        for statement in statements:
            bodies = {
                name: self.function(attr.name, statement)
                for name, attr in statement.own_attrs.items()
                if isinstance(attr, Symbol)
            }
            given, made = self.types(statement.operand_types), self.types(statement.result_types)
            with self.at(statement):
                results = self._results(b, statement, _operands(statement, given, values), made, bodies)
                for local, value in zip(statement.results, results):
                    _define(values, local, value)
        returned, stated = self.types(ending.operand_types), function.attrs.get("function_type")
        signature = list(map(self.types, stated)) if stated.__class__ is tuple else None
        with self.at(ending):
            outputs = _operands(ending, returned, values)
        with self.at(function):
            require(signature == [taken, returned], "function_type must match the body")
            states = function.attrs.get("states", {})
            require(isinstance(states, dict), 'expected states such as {cache = "new_cache"}')
            named = dict(zip(_names(function, "outputs", ending.operands), outputs))
            graph = Graph(b.inputs, tuple(b.ops), named, {key: str(name) for key, name in states.items()})
            verify_interface(graph)
            self._measure(graph)
        return graph

    def _measure(self, graph: Graph) -> None:
        """A few lines of nested calls could otherwise stand for more ops than any machine holds."""
        bodies = [x for op in graph.ops for x in op.attrs.values() if isinstance(x, Graph)]
        self.sizes[graph] = len(graph.ops) + sum(self.sizes[body] for body in bodies)
        self.depths[graph] = 1 + max((self.depths[body] for body in bodies), default=0)
        require(self.sizes[graph] <= MAX_NODES, f"with its calls it is past the limit of {MAX_NODES:,} ops")
        require(self.depths[graph] <= MAX_NESTING, f"calls nest past the limit of {MAX_NESTING} levels")

    def _results(
        self,
        b: Builder,
        statement: Statement,
        operands: list[Value],
        types: list[TensorType],
        bodies: dict[str, Graph],
    ) -> tuple[Value, ...]:
        dialect, _, kind = statement.kind.partition(".")
        require(
            (dialect == "npusim" or statement.kind == "arith.constant") and not statement.regions,
            f'expected an op such as "npusim.add", found {statement.kind!r}',
        )
        require(
            len(statement.results) == len(statement.result_types) > 0,
            "expected a name and a type for each result",
        )
        if kind == "constant":
            require(not operands and len(statement.results) == 1, "a constant has no operand and one result")
            return (self._constant(statement, *types),)
        attrs = {name: _attribute(attr) for name, attr in statement.own_attrs.items()} | bodies
        host = attrs.pop("host", False) is True
        name = statement.location.name or statement.results[0]
        kind = known.kind if (known := definitions().get(kind)) else kind  # a plugin's op comes first
        op = b.emit(kind, operands, attrs, name=name, sources=statement.location.sources, host=host)
        if [result.type for result in op.results] != types:
            expected = ", ".join(spell_type(result.type) for result in op.results)
            raise NpusimError(f"expected this {kind} to give {expected}")
        for local, result in zip(statement.results, op.results):
            result.name = local
        return op.results

    def _constant(self, statement: Statement, type: TensorType) -> Value:
        match list(statement.own_attrs.items()):
            case [("weights", str(name))]:
                return Value(type, name, recipe=self.weights.recipe(name, type))
            case [("value", Dense() as dense)]:
                return Value(type, statement.results[0], recipe=dense_recipe(dense, type))
            case [("value", numbers)]:
                return Value(type, statement.results[0], recipe=Held(_literal(numbers, type)))
        raise NpusimError('expected a constant to have either weights = "name" or value = [...]')


def _names(function: Statement, key: str, default: list[str]) -> list[str]:
    names: list[str] = function.attrs.get(key, default)
    fits = isinstance(names, list) and [type(name) for name in names] == [str] * len(default)
    require(fits and len(set(names)) == len(names), f"expected {key} to list {len(default)} different names")
    return names


def _define(values: dict[str, Value], name: str, value: Value) -> None:
    require(name not in values, f"%{name} is defined twice")
    values[name] = value


def _operands(statement: Statement, types: list[TensorType], values: dict[str, Value]) -> list[Value]:
    require(len(statement.operands) == len(types), "expected a type for each operand")
    for name, type in zip(statement.operands, types):
        if name not in values:
            raise NpusimError(f"%{name} is not defined on an earlier line; {suggest(name, values)}")
        if values[name].type != type:
            raise NpusimError(f"expected the type of %{name} to be {spell_type(values[name].type)}")
    return [values[name] for name in statement.operands]


def _attribute(attr: Any) -> Any:
    """A dictionary is an extent, `{tokens = 512}`, or a format, `{codes = i8, scale = f32}`."""
    if isinstance(attr, Dense):
        values = dense_array(attr)
        require(values.size <= MAX_NODES, f"a list is past the limit of {MAX_NODES:,} entries")
        attr = values.tolist()
    if isinstance(attr, list):
        return tuple(map(_attribute, attr))
    if not isinstance(attr, dict):
        return attr
    match list(attr.items()):
        case [(name, int(capacity))]:
            return Extent(capacity, name)
    return groupwise_format(attr.get("codes"), {name: x for name, x in attr.items() if name != "codes"})


def _literal(numbers: Any, type: TensorType) -> Array:
    require(not type.quantised, "expected the values of a quantised constant to be in the weights file")
    dtype, flat = type.dtype, numbers if isinstance(numbers, list) else [numbers]
    if isinstance(numbers, list):
        require(len(flat) == type.size, f"expected one number, or a flat list of {type.size}")
    low, high = dtype.range
    for number in flat:
        fits = (
            isinstance(number, int | float)
            if dtype.is_float
            else isinstance(number, int) and low <= number <= high
        )
        require(fits, f"expected values of {dtype}, found {number!r}")
    with np.errstate(over="ignore"):
        array = np.array(flat, np.float64 if dtype.is_float else np.int64).astype(dtype.numpy)
    return (
        array.reshape(type.capacity)
        if isinstance(numbers, list)
        else np.broadcast_to(array[0], type.capacity)
    )
