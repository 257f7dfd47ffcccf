"""Run a model on an NPU that you do not have: its values and its cycles, from one lowered program."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npusim.display import Displayed
from npusim.errors import NpusimError

if TYPE_CHECKING:
    from npusim.frontends import load
    from npusim.ir import Builder, Graph
    from npusim.program import Program, Result, compile

__all__ = ["Builder", "Graph", "NpusimError", "Program", "Result", "compile", "load"]

# Nothing loads before it is used, so that the command line starts quickly.
_HOMES = {
    "load": "frontends",
    "Builder": "ir",
    "Graph": "ir",
    "compile": "program",
    "Program": "program",
    "Result": "program",
}
_MODULES = {
    "explore",
    "ir",
    "llm",
    "onnx_backend",
    "ops",
    "passes",
    "quant",
    "target",
    "testing",
    "torch_backend",
    "verify",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"npusim.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"npusim.{name}")
    raise AttributeError(f"module 'npusim' has no attribute '{name}'")


def _render(shown: object) -> str:
    from npusim.report.notebook import html

    return html(shown)


Displayed.render = _render


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES})
