"""Text to token ids and back, by a checkpoint's `tokenizer.json` or its SentencePiece model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from npusim.errors import NpusimError
from npusim.files import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Vocabulary(Protocol):
    def encode(self, text: str, framed: bool) -> list[int]:
        """With `framed`, the tokens that start or end every text of the model are added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out."""


Frame = tuple[list[int], list[int]]  # the tokens before and after every text


class TokenizerJson:
    def __init__(self, tokenizer: "Tokenizer", frame: Frame | None = None) -> None:
        self._tokenizer, self._frame = tokenizer, frame or ([], [])

    @staticmethod
    def read(path: Path) -> "TokenizerJson":
        from tokenizers import Tokenizer

        text = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise NpusimError(f"{path} is not a tokenizer: {error}; download or save it again") from None
        # A file keeps these from whatever it was last used for.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return TokenizerJson(tokenizer)

    def encode(self, text: str, framed: bool) -> list[int]:
        ids = list(self._tokenizer.encode(text, add_special_tokens=framed).ids)
        return [*self._frame[0], *ids, *self._frame[1]] if framed else ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))


class SentencePiece:
    def __init__(
        self, path: Path, added: Mapping[str, int], add_start: bool, add_end: bool, held: bytes | None = None
    ) -> None:
        """`held` is the model, if the file at `path` only contains it."""
        from sentencepiece import SentencePieceProcessor

        try:
            self._model = model = SentencePieceProcessor(model_proto=held or path.read_bytes())
        except (OSError, RuntimeError) as error:
            raise NpusimError(f"{path} is not a SentencePiece model: {error}; download it again") from None
        start, end = model.bos_id(), model.eos_id()
        self._frame = [start] * (add_start and start >= 0), [end] * (add_end and end >= 0)
        # SentencePiece would spell out a control token that a chat template has written.
        controls = [token for token in (start, end, model.unk_id()) if token >= 0]
        self._special = {model.id_to_piece(token): token for token in controls} | dict(added)
        longest_first = sorted(filter(None, self._special), key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(self, text: str, framed: bool) -> list[int]:
        ids: list[int] = []
        for part in self._splitter.split(text):
            ids += [self._special[part]] if part in self._special else self._model.encode(part)
        return [*self._frame[0], *ids, *self._frame[1]] if framed else ids

    def decode(self, ids: Sequence[int]) -> str:
        special, size = set(self._special.values()), len(self._model)
        return str(self._model.decode([token for token in ids if token < size and token not in special]))
