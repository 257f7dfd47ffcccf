"""A converter whose signature declares its operator: the builder, the inputs, then the attributes as keywords."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Declaration:
    function: Callable[..., Any]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters()[1:] if p.kind is not p.KEYWORD_ONLY]

    @cached_property
    def attributes(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters() if p.kind is p.KEYWORD_ONLY]

    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())
