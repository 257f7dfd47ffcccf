"""A checkpoint's way with text: its tokenizer, its chat template and the tokens that end a reply."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from npusim.errors import NpusimError
from npusim.files import read_text
from npusim.frontends.checkpoint import Checkpoint
from npusim.frontends.checkpoint.config import Tokens
from npusim.frontends.checkpoint.files import read_json
from npusim.llm.vocabularies import SentencePiece, TokenizerJson, Vocabulary

T = TypeVar("T")

# What the tokenizer classes of transformers assume where no file names a token.
_USUAL_TOKENS: dict[str, dict[str, Any]] = {
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "qwen": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}


class _Token(msgspec.Struct):
    content: str


class _Template(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_Template] | None = None
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    added_tokens_decoder: dict[int, _Token] = {}


class _GenerationConfig(msgspec.Struct):
    eos_token_id: Tokens = None
    user_token_id: int | None = None  # Baichuan's chat models have these two in place of a template
    assistant_token_id: int | None = None


class Text:
    """Each file is read when it is first needed, so token ids need none of them."""

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._config, self._folder = checkpoint.config, folder

    @cached_property
    def end_tokens(self) -> list[int]:
        given = (self._generation.eos_token_id, self._config.eos_token_id)
        ends = next((ids for ids in given if ids is not None), [])
        return [
            end for end in ([ends] if isinstance(ends, int) else ends) if 0 <= end < self._config.vocab_size
        ]

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        if (path := self._folder / "tokenizer.json").exists():
            return TokenizerJson.read(path)
        if (path := self._folder / "tokenizer.model").exists():
            settings = self._settings
            added = {token.content: index for index, token in settings.added_tokens_decoder.items()}
            added = added or self._optional("added_tokens.json", dict[str, int])
            usual = self._config.model_type != "baichuan"
            add_start = usual if settings.add_bos_token is None else settings.add_bos_token
            return SentencePiece(path, added, add_start, bool(settings.add_eos_token))
        return None

    def encode(self, text: str, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's message to a model that is about to answer, if it knows how."""
        if self.vocabulary is None:
            raise NpusimError(
                f"{self._folder} has no tokenizer (in a folder, tokenizer.json or tokenizer.model); give token ids"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise NpusimError(f"character {error.start + 1} of the text is not valid Unicode") from None
        if chat and self._template:
            return self.vocabulary.encode(self._render(self._template, text), framed=False)
        user, assistant = self._generation.user_token_id, self._generation.assistant_token_id
        if chat and user is not None and assistant is not None:
            return [user, *self.vocabulary.encode(text, framed=False), assistant]
        return self.vocabulary.encode(text, framed=True)

    @cached_property
    def _settings(self) -> _TokenizerConfig:
        return self._optional("tokenizer_config.json", _TokenizerConfig)

    @cached_property
    def _generation(self) -> _GenerationConfig:
        return self._optional("generation_config.json", _GenerationConfig)

    @cached_property
    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return read_text(path)
        given = (
            self._settings.chat_template
            or self._optional("chat_template.json", _TokenizerConfig).chat_template
        )
        return {x.name: x.template for x in given}.get("default") if isinstance(given, list) else given

    def _optional(self, name: str, type: type[T]) -> T:
        return read_json(self._folder / name, type) if (self._folder / name).exists() else type()

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        """By their roles, such as `bos_token`. The older file counts for more until the newer lists every token."""
        new, old = (
            self._optional(name, dict[str, Any])
            for name in ("tokenizer_config.json", "special_tokens_map.json")
        )
        kind = self._settings.tokenizer_class or self._config.model_type
        usual = next((tokens for name, tokens in _USUAL_TOKENS.items() if kind.lower().startswith(name)), {})
        given = usual | (old | new if self._settings.added_tokens_decoder else new | old)
        if isinstance(extra := given.get("extra_special_tokens"), dict):
            given |= extra
        spelled = {role: x.get("content") if isinstance(x, dict) else x for role, x in given.items()}
        return {role: x for role, x in spelled.items() if role.endswith("_token") and isinstance(x, str)}

    def _render(self, template: str, message: str) -> str:
        from npusim.llm.chat import render

        try:
            return render(template, message, self._special_tokens)
        except Exception as error:  # a template can fail in any way that Python can
            raise NpusimError(f"{self._folder}: the chat template fails: {error}; --raw skips it") from None


class Stream:
    """Passes on a reply's text as its tokens come, holding back a character until all its bytes are there."""

    def __init__(self, vocabulary: Vocabulary, write: Callable[[str], object]) -> None:
        self._decode, self._write = vocabulary.decode, write
        self._start = self._sent = 0

    def update(self, ids: Sequence[int], final: bool = False) -> None:
        # How a token is spelled depends on the one before it, so the last piece is decoded again.
        before, text = self._decode(ids[self._start : self._sent]), self._decode(ids[self._start :])
        if len(text) > len(before) and (final or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            self._write(text[len(before) :])
            self._start, self._sent = self._sent, len(ids)
