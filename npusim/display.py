"""How objects of any layer show in a notebook, although the pages that draw them lie above them all."""

from collections.abc import Callable
from typing import ClassVar


class Displayed:
    __slots__ = ()
    render: ClassVar[Callable[[object], str]]
    """Set by the package's root, the one module that may import every layer."""

    def _repr_html_(self) -> str:
        return Displayed.render(self)
