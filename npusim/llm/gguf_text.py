"""The tokenizer and the chat template that a GGUF file holds, as llama.cpp reads them."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from npusim.errors import NpusimError, suggest
from npusim.frontends.checkpoint import Checkpoint
from npusim.ir import require
from npusim.llm.text import Text
from npusim.llm.vocabularies import SentencePiece, TokenizerJson, Vocabulary

_UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 2, 3, 4, 6  # kinds of token, numbered as in SentencePiece

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: int) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_cases(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# A file names the patterns that cut a text into words before merging, but does not hold them.
_SPLITS = {
    "gpt-2": [_GPT2],
    **dict.fromkeys(["smollm", "refact", "starcoder"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["llama-bpe", "llama3", "smaug-bpe", "dbrx"], (_by_words(3),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (_by_words(1),)),
    "gpt-4o": [_by_cases(3, f"{_ENDINGS}?")],
    "tekken": [_by_cases(1)],
}
_WHOLE_WORDS = (
    "llama-bpe",
    "llama3",
    "tekken",
)  # these take a word that is a token as it is, and add a first token
# Besides those that a file names, llama.cpp ends a reply at these.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|endoftext|>", "<|return|>", "<|call|>")


class _Settings(msgspec.Struct):
    model: str = "none"
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


class GgufText(Text):
    def __init__(self, checkpoint: Checkpoint, path: Path, metadata: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, path)
        self._metadata = metadata
        own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        try:
            self._own = msgspec.convert(own, _Settings)
        except msgspec.ValidationError as error:
            raise NpusimError(f"{path}: its tokenizer is damaged: {error}") from None
        ids = {
            key.removesuffix("_token_id"): value for key, value in own.items() if key.endswith("_token_id")
        }
        self._ids = {role: index for role, index in ids.items() if index in range(len(self._own.tokens))}
        kinds = zip(self._own.tokens, self._own.token_type)
        self._added = {token: kind for token, kind in kinds if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}

    @cached_property
    def end_tokens(self) -> list[int]:
        named = {self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids}
        # In gpt-oss this one ends a message, after which the reply goes on.
        ends = [*_ENDS, *["<|end|>"] * ("<|return|>" not in self._added)]
        return sorted(named | {self._own.tokens.index(token) for token in ends if token in self._added})

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        makers = {
            "none": lambda: None,
            "no_vocab": lambda: None,
            "gpt2": self._byte_pairs,
            "llama": self._pieces,
        }
        require(
            self._own.model in makers, f"{self._folder}: the tokenizer {self._own.model!r} is not implemented"
        )
        return makers[self._own.model]()

    @cached_property
    def _template(self) -> str | None:
        return str(self._metadata.get("tokenizer.chat_template", "")) or None

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        roles = {"unknown": "unk", "padding": "pad"}
        return {
            f"{roles.get(role, role)}_token": self._own.tokens[index] for role, index in self._ids.items()
        }

    def _frame(self, usual: bool) -> tuple[list[int], list[int]]:
        start = usual if self._own.add_bos_token is None else self._own.add_bos_token
        first, last = (
            [self._ids[role]] if wanted and role in self._ids else []
            for role, wanted in (("bos", start), ("eos", self._own.add_eos_token))
        )
        return first, last

    def _byte_pairs(self) -> Vocabulary:
        from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

        own = self._own
        hint = suggest(own.pre, _SPLITS)
        require(
            own.pre in _SPLITS, f"{self._folder}: the pre-tokenizer {own.pre!r} is not implemented; {hint}"
        )
        tokens = {token: index for index, token in enumerate(own.tokens)}
        merges = [merge.partition(" ")[::2] for merge in own.merges]
        try:
            tokenizer = Tokenizer(models.BPE(tokens, merges, ignore_merges=own.pre in _WHOLE_WORDS))
        except Exception as error:  # the library raises nothing narrower
            raise NpusimError(f"{self._folder}: its tokenizer is damaged: {error}") from None
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[own.pre]]
        octets = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Sequence([*splits, octets]),
            decoders.ByteLevel(),
        )
        added = [AddedToken(token, special=kind != _USER_DEFINED) for token, kind in self._added.items()]
        tokenizer.add_tokens(added)
        return TokenizerJson(tokenizer, self._frame(own.pre in _WHOLE_WORDS))

    def _pieces(self) -> Vocabulary:
        from sentencepiece import sentencepiece_model_pb2

        own, model = self._own, sentencepiece_model_pb2.ModelProto()
        for token, score, kind in zip(own.tokens, own.scores, own.token_type):
            unknown = token == self._special_tokens.get("unk_token", "<unk>")
            model.pieces.add(
                piece=token, score=score, type=_UNKNOWN if unknown else _CONTROL if kind == _UNKNOWN else kind
            )
        model.trainer_spec.model_type, model.trainer_spec.byte_fallback = (
            model.trainer_spec.BPE,
            _BYTE in own.token_type,
        )
        model.normalizer_spec.add_dummy_prefix = own.add_space_prefix
        model.normalizer_spec.remove_extra_whitespaces = False
        model.trainer_spec.bos_piece = self._special_tokens.get("bos_token", "<s>")
        model.trainer_spec.eos_piece = self._special_tokens.get("eos_token", "</s>")
        model.trainer_spec.unk_piece = self._special_tokens.get("unk_token", "<unk>")
        start, end = map(bool, self._frame(True))
        controls = {
            token: own.tokens.index(token) for token, kind in self._added.items() if kind != _USER_DEFINED
        }
        return SentencePiece(self._folder, controls, start, end, model.SerializeToString())
