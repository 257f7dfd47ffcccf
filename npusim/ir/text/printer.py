"""From a graph to its text."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from npusim.files import replacing
from npusim.ir.graph import Graph, Op, Value
from npusim.ir.names import Names
from npusim.ir.recipes import Recipe
from npusim.ir.registry import definition
from npusim.ir.text.spelling import DTYPE_NAMES, VERSION, quote, spell_float
from npusim.ir.text.weights import weights_path, write_weights
from npusim.ir.types import DType, Extent, TensorType
from npusim.quant import Format, integer

_INLINE = 16  # constants of up to this many elements stand in the text


def to_text(graph: Graph) -> str:
    return _Printer(graph).text


def save(graph: Graph, path: str | Path, comment: str = "") -> None:
    """Writes `x.mlir` and `x.safetensors`. It may replace a pair that it wrote, but no other input."""
    printer, weights = _Printer(graph), weights_path(path)
    again = weights.exists() and not Path(path).is_symlink()
    with replacing(path, again) as text_draft, replacing(weights, again) as weights_draft:
        text_draft.write_text((comment and f"// {comment}\n") + printer.text, "utf-8", "backslashreplace")
        write_weights({name: recipe for recipe, name in printer.weights.items()}, weights_draft, path)


def spell_type(type: TensorType) -> str:
    fields: dict[str, Any] = _format_fields(type.format) if type.quantised else {"codes": type.dtype}
    element = DTYPE_NAMES[fields.pop("codes")]
    if any(isinstance(size, Extent) for size in type.shape):
        fields["extents"] = [size.name if isinstance(size, Extent) else "" for size in type.shape]
    sizes = "".join(f"{size}x" for size in type.capacity)
    return f"tensor<{sizes}{element}{f', {_spell(fields)}' if fields else ''}>"


def _format_fields(format: Format) -> dict[str, Any]:
    fields = {
        "codes": DType(f"{'i' if format.signed else 'u'}{format.encoding.slot}"),
        "encoding": None if format.encoding == integer(format.encoding.slot) else format.encoding.name,
        "group": format.group,
        "scale": DType(format.scale),
        "zero": format.zero,
    }
    return {name: value for name, value in fields.items() if value not in (None, "none")}


class _Verbatim(str):
    """Text that is already spelled."""


def _spell(attr: Any) -> str:
    match attr:
        case _Verbatim():
            return attr
        case DType():
            return DTYPE_NAMES[attr]
        case str():
            return quote(attr)
        case bool():
            return str(attr).lower()
        case Extent():
            return _spell({attr.name: int(attr)})
        case float():
            return spell_float(attr)
        case Format():
            return _spell(_format_fields(attr))
        case tuple() | list():
            return f"[{', '.join(map(_spell, attr))}]"
        case Mapping():
            keys = (key if re.fullmatch(r"[A-Za-z_][\w.]*", key, re.ASCII) else quote(key) for key in attr)
            return (
                "{" + ", ".join(f"{key} = {_spell(value)}" for key, value in zip(keys, attr.values())) + "}"
            )
    return str(attr)


def _identifier(name: str) -> str:
    plain = re.sub(r"[^\w.]+", "_", name, flags=re.ASCII).strip("_.")
    return plain if plain[:1].isalpha() else f"v{plain}"


def _signature(operands: Iterable[Value], results: Iterable[Value]) -> str:
    given, made = ([spell_type(value.type) for value in values] for values in (operands, results))
    return f"({', '.join(given)}) -> {made[0] if len(made) == 1 else '(' + ', '.join(made) + ')'}"


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self.weights: dict[Recipe, str] = {}
        self._keys, self._symbols = Names(), Names()
        self._functions = {graph: self._symbols.claim("main")}
        self._waiting = [graph]
        lines = ['"builtin.module"() ({']
        for function in self._waiting:  # grows as fused ops are met
            lines += self._function(function)
        self.text = "\n".join([*lines, f"}}) {{npusim.version = {VERSION}}} : () -> ()", ""])

    def _function(self, graph: Graph) -> list[str]:
        taken, names, body = Names(), dict[Value, str](), list[str]()

        def define(values: Iterable[Value]) -> str:
            fresh = {value: "%" + taken.claim(_identifier(value.name)) for value in values}
            names.update(fresh)
            return ", ".join(fresh.values())

        def use(values: Iterable[Value]) -> str:
            for value in values:
                if value not in names:
                    attrs, types = _spell(self._constant(value)), _signature([], [value])
                    body.append(f'{define([value])} = "npusim.constant"() {attrs} : {types}')
            return ", ".join(names[value] for value in values)

        inputs, outputs = graph.inputs.values(), graph.outputs.values()
        arguments = ", ".join(f"{define([value])}: {spell_type(value.type)}" for value in inputs)
        for op in graph.ops:
            operands = use(op.operands)
            body.append(f'{define(op.results)} = "npusim.{op.kind}"({operands}){self._ending(op)}')
        returned = use(outputs)
        body.append(f'"func.return"({returned}) : {_signature(outputs, [])}')
        interface: dict[str, Any] = {"inputs": list(graph.inputs), "outputs": list(graph.outputs)}
        if graph.states:
            interface["states"] = graph.states
        header = f"sym_name = {quote(self._functions[graph])}, function_type = {_signature(inputs, outputs)}"
        return [
            f'  "func.func"() <{{{header}}}> ({{',
            f"  ^bb0({arguments}):",
            *(f"    {line}" for line in body),
            f"  }}) {_spell(interface)} : () -> ()",
        ]

    def _constant(self, value: Value) -> dict[str, Any]:
        assert value.recipe is not None
        if value.type.size <= _INLINE and (small := value.small()) is not None:
            numbers = small.astype(float if value.type.is_float else int).ravel().tolist()
            return {"value": numbers if value.shape else numbers[0]}
        if value.recipe not in self.weights:
            # A quantised constant takes three keys, so no other constant may end like one of them.
            name = re.sub(r"\.(codes|scales|zeros)$|^__metadata__$", r"_\1", value.name)
            self.weights[value.recipe] = self._keys.claim(name)
        return {"weights": self.weights[value.recipe]}

    def _ending(self, op: Op) -> str:
        """The attributes that are not at their defaults, the types and the location."""
        defaults = definition(op.kind).defaults
        attrs = {name: attr for name, attr in op.attrs.items() if attr != defaults[name]}
        if "body" in attrs and isinstance(attrs["body"], Graph):
            attrs["body"] = _Verbatim("@" + self._symbol(op))
        if op.host:
            attrs["host"] = True
        sources = "" if op.sources == (op.name,) else f"(fused{_spell(op.sources)})"
        spelled = f" {_spell(attrs)}" if attrs else ""
        return f"{spelled} : {_signature(op.operands, op.results)} loc({quote(op.name)}{sources})"

    def _symbol(self, op: Op) -> str:
        body = op.attrs["body"]
        if body not in self._functions:
            self._functions[body] = self._symbols.claim(_identifier(op.label)[:60])
            self._waiting.append(body)
        return self._functions[body]
