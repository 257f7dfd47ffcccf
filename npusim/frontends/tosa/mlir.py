"""The model that a module of MLIR's TOSA dialect holds."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from inspect import Parameter
from typing import Any, get_args

import numpy as np

from npusim.errors import NpusimError
from npusim.frontends.flatbuffer import Bool, Int32
from npusim.frontends.tosa.model import DTYPES, Block, Model, Operator, Tensor
from npusim.frontends.tosa.registry import BlockName, Number
from npusim.ir import DType, require
from npusim.ir.names import Names
from npusim.ir.text.dense import dense_array, dense_recipe
from npusim.ir.text.tree import Dense, Opaque, Region, Statement, Symbol, Type

_ELEMENTS = {"i1": "BOOL", "index": "SHAPE", "f32": "FP32", "f16": "FP16", "bf16": "BF16"}
_INTEGER = re.compile(r"(?:!quant\.\w+<\s*)?(?:(u)i?|i)([0-9]+)")  # a quantised type is held as its codes
_SHAPE = re.compile(r"!tosa\.shape<\s*([0-9]{1,9})\s*>")
_STAND_INS = {"arith.constant": "CONST", "tensor.cast": "IDENTITY"}
# Where converters from other frameworks keep the name of a function's argument or result.
_PORT_NAMES = ("tosa.tensor_name", "tf_saved_model.index_path", "ml_program.identifier")


def read_module(module: Statement) -> Model:
    functions = [op for op in module.body if op.kind == "func.func" and op.body]
    public = [op for op in functions if op.attrs.get("sym_visibility", "public") == "public"]
    chosen = [op for op in functions if op.attrs.get("sym_name") == "main"] or public
    require(len(chosen) == 1, "it needs a function named main, or only one that is public")
    return _Reader(module).model(chosen[0])


class _Reader:
    def __init__(self, module: Statement) -> None:
        self._blocks: dict[str, Block] = {}
        self._names: dict[str, str] = {}  # of the main function's arguments
        self._globals = [op for op in module.body if op.kind == "tosa.variable"]

    def model(self, function: Statement) -> Model:
        region, taken = function.regions[0], Names()
        inputs = map(taken.claim, _port_names(function, "input", "arg_attrs", len(region.arguments)))
        self._names = {local: name for (local, _), name in zip(region.arguments, inputs)}
        block = self._block(Region(region.arguments, [*self._globals, *region.body]))
        tensors, operators, outputs = dict(block.tensors), list(block.operators), []
        stated = _port_names(function, "output", "res_attrs", len(block.outputs))
        for wanted, source, type in zip(stated, block.outputs, region.body[-1].operand_types):
            outputs.append(name := wanted if wanted == source else taken.claim(wanted))
            if name != source:
                tensors[name] = _tensor(name, type)
                operators.append(Operator("IDENTITY", name, [source], [name], lambda declared: {}))
        return Model(Block(tensors, operators, block.inputs, outputs), self._blocks)

    def _named(self, locals: Sequence[str]) -> list[str]:
        return [self._names.get(local, f"%{local}") for local in locals]

    def _block(self, region: Region) -> Block:
        ends = region.body and region.body[-1].kind in ("func.return", "tosa.yield")
        require(ends, 'each of its regions must end with "func.return" or "tosa.yield"')
        *statements, ending = region.body
        require(
            len(ending.operands) == len(ending.operand_types),
            f"its {ending.kind} needs a type for each value",
        )
        inputs = self._named([local for local, _ in region.arguments])
        tensors = [_tensor(name, type) for name, (_, type) in zip(inputs, region.arguments)]
        operators = []
        for op in statements:
            if op.kind == "tosa.variable":
                tensors.append(_variable(op))
                continue
            attrs = op.own_attrs
            kind = _STAND_INS.get(op.kind, op.kind[5:].upper() if op.kind.startswith("tosa.") else op.kind)
            operands, results = self._named(op.operands), self._named(op.results)
            data = attrs.pop("values", None) or attrs.pop("value", None) if kind.startswith("CONST") else None
            tensors += [_tensor(name, type, data) for name, type in zip(results, op.result_types)]
            if kind.startswith("VARIABLE_"):
                (operands if kind == "VARIABLE_READ" else results).append(
                    f"@{_symbol(attrs.pop('name', ''))}"
                )
            blocks = []
            for inner in op.regions:
                block = self._block(inner)
                blocks.append(f"region {len(self._blocks)}")
                self._blocks[blocks[-1]] = block
            name = op.location.name or next(iter(results), op.kind)
            element = _element(op.operand_types[0].element) if op.operand_types else ""
            read = partial(_attributes, attrs, blocks, DTYPES.get(element))
            operators.append(Operator(kind, name, operands, results, read, op.location.origins))
        return Block({x.name: x for x in tensors}, operators, inputs, self._named(ending.operands))


def _port_names(function: Statement, side: str, key: str, count: int) -> list[str]:
    names = [f"{side}_{place}" for place in range(count)]
    match function.attrs.get("tf.entry_function"):
        case dict(entry) if len(listed := str(entry.get(f"{side}s", "")).split(",")) == count and all(listed):
            return listed
    stated = function.attrs.get(key)
    for place, attrs in enumerate(stated[:count] if isinstance(stated, list) else ()):
        match [attrs[name] for name in _PORT_NAMES if isinstance(attrs, dict) and name in attrs]:
            case [str(name), *_] | [[str(name)], *_] if name:
                names[place] = name
    return names


def _element(spelled: str) -> str:
    if spelled not in _ELEMENTS and (integer := _INTEGER.match(spelled)):
        return f"{'UINT' if integer[1] else 'INT'}{integer[2]}"
    return _ELEMENTS.get(spelled, ascii(spelled[:60])[1:-1])


def _tensor(name: str, type: Type, data: Any = None, variable: str | None = None) -> Tensor:
    recipe = partial(dense_recipe, data) if isinstance(data, Dense) else None
    if not type.is_tensor and (shape := _SHAPE.fullmatch(type.element)):
        return Tensor(name, "SHAPE", (int(shape[1]),), recipe)
    element = _element(type.element) if type.is_tensor else f"{type}, outside a tensor,"
    return Tensor(name, element, type.shape, recipe, variable)


def _symbol(attr: Any) -> str:
    return attr.name if isinstance(attr, Symbol) else str(attr)


def _spelled(attr: Any) -> str:
    """The element type that an attribute names."""
    return (
        attr.element if isinstance(attr, Type) else "i1" if attr is DType.BOOL else re.sub("^u", "ui", attr)
    )


def _variable(op: Statement) -> Tensor:
    name, data = _symbol(op.attrs.get("sym_name", op.attrs.get("name"))), op.attrs.get("initial_value")
    if isinstance(data, Dense):
        return _tensor(f"@{name}", data.type, data, name)
    element = op.attrs.get("type")
    require(isinstance(element, Type | DType), f"its variable {name!r} has no type")
    return _tensor(f"@{name}", Type(op.offset, _spelled(element), is_tensor=True), variable=name)


def _attributes(
    attrs: Mapping[str, Any], blocks: Sequence[str], dtype: DType | None, declared: Sequence[Parameter]
) -> dict[str, Any]:
    called = [p.name for p in declared if p.annotation is BlockName]
    require(len(called) == len(blocks), f"it has {len(blocks)} regions, and takes {len(called)}")
    plain = {p.name: p.annotation for p in declared if p.name not in called}
    if unknown := attrs.keys() - plain:
        raise NpusimError(f"TOSA 1.0 gives it no attribute {min(unknown)!r}; export it again as TOSA 1.0")
    read = {name: _attribute(name, kind, attrs.get(name), dtype) for name, kind in plain.items()}
    return read | dict(zip(called, blocks))


def _attribute(name: str, kind: Any, attr: Any, dtype: DType | None) -> Any:
    """As the flatbuffer would hold it. MLIR leaves out only flags and choices that are at their defaults."""
    held = get_args(kind)[0]
    if isinstance(attr, Dense):
        attr = dense_array(attr).tolist() if attr.type.shape and len(attr.type.shape) == 1 else attr
    if kind == Bool:
        if attr is None or isinstance(attr, bool):
            return bool(attr)
    elif isinstance(held, type) and issubclass(held, IntEnum):
        choice = "UNKNOWN" if attr is None else _choice(attr)
        if choice in held.__members__:
            return held[choice]
    elif kind == Number:
        if (
            dtype
            and isinstance(attr, int | float)
            and (dtype.is_float or dtype.range[0] <= attr <= dtype.range[1])
        ):
            return np.array([attr], float if dtype.is_float else int).astype(dtype.numpy).view(np.uint8)
    elif kind == Int32:
        if type(attr) is int:
            return attr
    elif isinstance(attr, list) and all(type(entry) is int for entry in attr):
        return tuple(attr)
    raise NpusimError(f"it has no {name}" if attr is None else f"its {name} cannot be {attr!r:.60}")


def _choice(attr: Any) -> str:
    """`"NAME"` before LLVM 22, `#tosa.kind<NAME>` since, or an element type."""
    if isinstance(attr, Type | DType):
        return _element(_spelled(attr))
    return re.sub(r".*[< ](\w+)\s*>$", r"\1", attr.text) if isinstance(attr, Opaque) else str(attr)
