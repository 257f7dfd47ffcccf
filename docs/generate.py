"""Rewrites the parts of the manual that come from the code. `make docs` runs it."""

import inspect
import re
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name

from typer.main import get_command

from npusim.cli import app
from npusim.frontends.tflite.registry import CONVERTERS as TFLITE_OPS
from npusim.frontends.tflite.registry import is_known
from npusim.frontends.tosa.registry import CONVERTERS as TOSA_OPS
from npusim.frontends.tosa.registry import Ints
from npusim.ir import definitions
from npusim.ir.registry import REQUIRED
from npusim.target.describe import key_reference

DOCS = Path(__file__).parent
SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def one_line(text):
    return " ".join(text.split()).replace("|", "\\|")


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(one_line(cell) for cell in line)} |\n" for line in lines)


def ops():
    def default(value):
        if isinstance(value, Enum | bool) or value is None:
            return str(value).lower()
        return (
            f'"{value}"'
            if isinstance(value, str)
            else str(list(value) if isinstance(value, tuple) else value)
        )

    def row(op):
        operands = [
            f"{p.name}..."
            if p.kind is p.VAR_POSITIONAL
            else p.name
            if p.default is REQUIRED
            else f"[{p.name}]"
            for p in op.operands
        ]
        parameters = inspect.signature(op.rule).parameters
        attrs = []
        for name, value in op.defaults.items():
            choices = [x for x in getattr(parameters[name].annotation, "__args__", ()) if isinstance(x, str)]
            shown = f"`{name}`" if value in (REQUIRED, None) else f"`{name} = {default(value)}`"
            attrs.append(shown + (f" ({', '.join(choices)})" if choices else " (optional)" * (value is None)))
        return f"`{op.kind}({', '.join(operands)})`", ", ".join(attrs), op.doc

    ordered = sorted(definitions().values(), key=lambda op: (op.family, op.rule.__module__))
    return "\n".join(
        f"### {title}\n\n"
        + table(["Op", "Attributes", "Meaning"], [row(op) for op in ordered if op.composite == wanted])
        for title, wanted in (("Primitives", False), ("Composites", True))
    )


def onnx_ops():
    def row(op, converter):
        takes = [
            f"`{name}`" + (f" ({', '.join(filter(None, map(str, p.choices)))})" if p.choices else "")
            for name, p in converter.attributes.items()
            if p not in converter.inputs
        ]
        known = [f"`{p.name}`" for p in converter.inputs if p.name in converter.attributes]
        note = inspect.getdoc(converter.function) if inspect.isfunction(converter.function) else None
        return op, ", ".join(takes), ", ".join(known), note or ""

    converters = resolve_name("npusim.frontends.onnx.registry:CONVERTERS")
    return "\n".join(
        f"### {title}\n\n"
        + table(
            ["Op", "Attributes", "Inputs known at import", "Notes"],
            [row(op, converters[domain, op]) for domain, op in sorted(converters) if domain == wanted],
        )
        for title, wanted in (("Default domain", ""), ("com.microsoft", "com.microsoft"))
    )


def tflite_ops():
    def row(op, converter):
        known = [f"`{p.name}`" for p in converter.inputs if is_known(p)]
        note = inspect.getdoc(converter.function) if inspect.isfunction(converter.function) else None
        return op, ", ".join(converter.takes), ", ".join(known), note or ""

    rows = [row(op, TFLITE_OPS[op]) for op in sorted(TFLITE_OPS)]
    return table(["Op", "Types", "Inputs known at import", "Notes"], rows)


def tosa_ops():
    def row(op, converter):
        known = [f"`{p.name}`" for p in converter.inputs if p.annotation == Ints]
        return op, ", ".join(converter.takes), ", ".join(known), inspect.getdoc(converter.function) or ""

    return "\n".join(
        f"### {title}\n\n"
        + table(
            ["Op", "Types", "Inputs known at import", "Notes"],
            [row(op, converter) for op, converter in sorted(TOSA_OPS.items()) if converter.draft == draft],
        )
        for title, draft in (("TOSA 1.0", False), ("From the draft of TOSA 1.1", True))
    )


def commands():
    def row(option):
        value = "" if option.is_flag else f" {option.metavar or 'VALUE'}"
        notes = " May be repeated." * option.multiple
        if option.default not in (None, False):
            notes += f" Default: {option.default}."
        return f"`{option.opts[0]}{value}`", (option.help or "") + notes

    found = get_command(app).commands
    rows = {
        name: [row(p) for p in command.params if p.param_type_name == "option"]
        for name, command in found.items()
    }
    shared = [each for each in rows["lower"] if each in rows["run"] and each in rows["verify"]]
    parts = ["## Options of commands that take a model\n\n" + table(["Option", "Meaning"], shared)]
    for name, command in found.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        usage = [(p.metavar or p.name.upper()).strip("[]") for p in arguments]
        usage = [word if p.required else f"[{word}]" for word, p in zip(usage, arguments)]
        own = [each for each in rows[name] if each not in shared or "MODEL" not in usage]
        parts.append(f"## `{' '.join(['npusim', name, *usage])}`\n\n{inspect.cleandoc(command.help)}\n")
        parts += [table(["Option", "Meaning"], own)] * bool(own)
    return "\n".join(parts)


API = """
    npusim:load npusim:compile npusim:Program npusim:Result npusim:Builder npusim.ir.text:save npusim.ops:evaluate
    npusim.llm:load npusim.llm:LLM npusim.llm:estimate npusim.llm:compare npusim.verify:verify npusim.explore:sweep
    npusim.explore:advise npusim.explore:diff
    npusim.report:print_report npusim.report.pages:report_page
    npusim.testing:assert_agrees npusim.testing:assert_within_bound npusim.testing:assert_same_values
    npusim.testing.strategies:graphs
"""


def api():
    def entry(name, thing):
        call = ""
        if inspect.isfunction(thing):
            parameters = [
                p.replace(annotation=p.empty, default=p.default if len(repr(p.default)) < 30 else ...)
                for p in inspect.signature(thing).parameters.values()
                if p.name != "self"
            ]
            call = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
        title = "" if inspect.isclass(thing) else f"`{name}{call}`\n\n"
        return f"{title}{inspect.getdoc(thing)}\n"

    parts = []
    for path in API.split():
        name, thing = path.replace(":", "."), inspect.unwrap(resolve_name(path))
        parts.append(f"## {name}\n\n{entry(thing.__name__, thing)}")
        members = vars(thing).items() if inspect.isclass(thing) else ()
        parts += [
            entry(f"{thing.__name__}.{member}", inspect.unwrap(value))
            for member, value in members
            if not member.startswith("_") and value.__doc__
        ]
    return "\n".join(parts)


def keys():
    return table(["Key", "Default", "Meaning"], [(f"`{key}`", *rest) for key, *rest in key_reference()])


def limits():
    source = inspect.getsource(resolve_name("npusim.limits"))
    found = re.findall(r"^(\w+) = .*  # (.*)", source, re.MULTILINE)
    return table(
        ["What", "At most"], [(what, f"{resolve_name(f'npusim.limits:{name}'):,}") for name, what in found]
    )


def current(text):
    """A page with its generated sections brought up to date."""
    return SECTION.sub(lambda found: found[1] + globals()[found[2]]() + found[3], text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(current(page.read_text("utf-8")), "utf-8")
