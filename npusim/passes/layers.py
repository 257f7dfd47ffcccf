"""Which weight format the user chose for each layer."""

import re
from collections.abc import Container, Mapping
from difflib import get_close_matches
from fnmatch import translate

from npusim.errors import NpusimError
from npusim.ir import Op
from npusim.passes.base import Context
from npusim.quant import Scheme, parse_scheme

_DEFAULT, _KEEP = "*", "none"


def _layers_like(pattern: str, layers: list[Op]) -> list[Op]:
    """The layers in whose own, weight or source names a glob matches whole words."""
    glob = translate(pattern).removesuffix(r"\Z").removesuffix(r"\z")
    before, after = (
        edge if end.isalnum() else ""
        for edge, end in ((r"(?<![^\W_])", pattern[:1]), (r"(?![^\W_])", pattern[-1:]))
    )
    search = re.compile(before + glob + after, re.IGNORECASE).search
    found = [op for op in layers if any(map(search, (op.name, op.operands[1].name, *op.sources)))]
    if not found:
        names = [op.name for op in layers]
        hint = (
            f"the names are like {', '.join(get_close_matches(pattern, names, 3, 0))}"
            if names
            else "there is none"
        )
        raise NpusimError(f"the weights pattern '{pattern}' matches no layer with weights; {hint}")
    return found


def schemes_by_layer(
    layers: list[Op], context: Context, default: str = _KEEP, spared: Container[Op] = ()
) -> dict[str, Scheme | None]:
    """The scheme of each layer. `*` is the default wherever it stands, and among the rest the last wins."""
    weights = context.options.weights or {}
    texts = {_DEFAULT: default, **(weights if isinstance(weights, Mapping) else {_DEFAULT: weights})}
    chosen: dict[str, Scheme | None] = {}
    for pattern in sorted(texts, key=lambda pattern: pattern != _DEFAULT):
        text = str(texts[pattern])
        scheme = None if text.lower() == _KEEP else parse_scheme(text, context.target.types.scale)
        usual = [layer for layer in layers if layer not in spared]
        matching = usual if pattern == _DEFAULT else _layers_like(pattern, layers)
        chosen |= {layer.name: scheme for layer in matching}
    return chosen
