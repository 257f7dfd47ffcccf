"""Chat templates. They come from strangers, so they run in a sandbox, with what transformers offers them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import NoReturn

from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def render(template: str, message: str, special_tokens: Mapping[str, str]) -> str:
    """The prompt for a model that is about to answer a user's message."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    jinja.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
    return jinja.from_string(template).render(
        special_tokens,
        messages=[{"role": "user", "content": message}],
        add_generation_prompt=True,
        tools=None,
        documents=None,
        raise_exception=_refuse,
        strftime_now=lambda style: datetime.now().strftime(style),
    )
