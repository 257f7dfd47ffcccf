"""One run of a decoder."""

from dataclasses import dataclass

from npusim.ir import F32, DType
from npusim.quant import Format


@dataclass(frozen=True)
class Step:
    """What one run takes: up to `tokens` new tokens, which end a context of up to `context`.

    Both are extents of the graph, except that a single token is a plain size, so that no target pads it.
    """

    tokens: int
    context: int
    batch: int = 1
    cache: DType | Format = F32
    all_logits: bool = False  # if not, the head runs for the last token alone
    routing: bool = False  # whether each router's choices are outputs too
    dtype: DType = F32  # what lowering will make it compute in; the graph itself is float32

    def extents(self, tokens: int, context: int) -> dict[str, int]:
        return {"tokens": tokens, "context": context} if self.tokens > 1 else {"context": context}
