"""Writes TOSA graphs as generic MLIR, without the code under test."""

from typing import NamedTuple

import numpy as np


class Named(NamedTuple):
    name: str
    type: str


class Spelled(str):
    """An attribute that is text already."""


def tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def choice(kind, name):
    return Spelled(f"#tosa.{kind}<{name}>")


def _spell(attr):
    if isinstance(attr, Spelled):
        return attr
    if isinstance(attr, bool):
        return str(attr).lower()
    return f"{attr} : i32" if isinstance(attr, int) else f"array<i64: {', '.join(map(str, attr))}>"


class Function:
    def __init__(self):
        self.inputs, self.lines, self.globals, self._count = {}, [], [], 0

    def fresh(self, type):
        self._count += 1
        return Named(f"%v{self._count}", type)

    def input(self, name, type):
        self.inputs[name] = self.fresh(type)
        return self.inputs[name]

    def op(self, kind, operands, *types, regions=(), **attrs):
        results = [self.fresh(type) for type in types]
        spelled = ", ".join(f"{name} = {_spell(attr)}" for name, attr in attrs.items())
        self.lines.append(
            f'{", ".join(x.name for x in results)}{" = " * bool(results)}"tosa.{kind}"'
            f"({', '.join(x.name for x in operands)}){f' <{{{spelled}}}>' * bool(attrs)}"
            f"{(' (' + ', '.join(regions) + ')') * bool(regions)}"
            f" : ({', '.join(x.type for x in operands)}) -> ({', '.join(types)})"
        )
        return results[0] if len(results) == 1 else results

    def const(self, values, element):
        type = tensor(np.shape(values), element)
        literal = str(np.asarray(values).tolist()).lower()
        return self.op("const", [], type, values=Spelled(f"dense<{literal}> : {type}"))

    def shape(self, *sizes):
        values = Spelled(f"dense<{list(sizes)}> : tensor<{len(sizes)}xindex>")
        return self.op("const_shape", [], f"!tosa.shape<{len(sizes)}>", values=values)

    def region(self, types, body):
        outer, self.lines = self.lines, []
        arguments = [self.fresh(type) for type in types]
        self.op("yield", body(*arguments))
        inner, self.lines = self.lines, outer
        return "\n".join(["{", f"^bb0({', '.join(map(': '.join, arguments))}):", *inner, "}"])

    def text(self, **outputs):
        given, made = (", ".join(x.type for x in ports.values()) for ports in (self.inputs, outputs))
        takes, gives = (
            ", ".join(f'{{tosa.tensor_name = "{name}"}}' for name in ports)
            for ports in (self.inputs, outputs)
        )
        header = f'sym_name = "main", function_type = ({given}) -> ({made})'
        header += f", arg_attrs = [{takes}], res_attrs = [{gives}]"
        return "\n".join([
            '"builtin.module"() ({', *self.globals, f'"func.func"() <{{{header}}}> ({{',
            f"^bb0({', '.join(map(': '.join, self.inputs.values()))}):", *self.lines,
            f'"func.return"({", ".join(x.name for x in outputs.values())}) : ({made}) -> ()',
            "}) : () -> ()", "}) : () -> ()", "",
        ])  # fmt: skip

    def rescale(self, x, to, real, zeros=(0, 0), rounding="DOUBLE_ROUND"):
        element, wide = x.type[:-1].rpartition("x")[2], x.type.endswith("i48>")
        fraction, exponent = np.frexp(np.atleast_1d(real))
        bits = 15 if wide else 31
        operands = [
            x,
            self.const((fraction * 2**bits).astype(int), "i16" if wide else "i32"),
            self.const(bits - exponent, "i8"),
            self.const([zeros[0]], element),
            self.const([zeros[1]], to),
        ]
        return self.op(
            "rescale",
            operands,
            f"{x.type.rpartition('x')[0]}x{to}>",
            scale32=not wide,
            rounding_mode=choice("rounding_mode", rounding),
            per_channel=np.ndim(real) > 0,
            input_unsigned=False,
            output_unsigned=False,
        )


def saved(tmp_path, function, **outputs):
    (path := tmp_path / "graph.mlir").write_text(function.text(**outputs))
    return path
