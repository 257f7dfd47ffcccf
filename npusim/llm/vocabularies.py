"""Text to token ids and back, by a checkpoint's `tokenizer.json` or its SentencePiece model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from npusim.errors import NpusimError
from npusim.files import read_text


class Vocabulary(Protocol):
    def encode(self, text: str, framed: bool) -> list[int]:
        """With `framed`, the tokens that start or end every text of the model are added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out."""


class TokenizerJson:
    def __init__(self, path: Path) -> None:
        from tokenizers import Tokenizer

        text = read_text(path)
        try:
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise NpusimError(f"{path} is not a tokenizer: {error}; download or save it again") from None
        # A file keeps these from whatever it was last used for.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, framed: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=framed).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))


class SentencePiece:
    def __init__(self, path: Path, added: Mapping[str, int], add_start: bool, add_end: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self._model = model = SentencePieceProcessor(model_file=str(path))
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
