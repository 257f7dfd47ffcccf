"""`npusim compare`: weight formats against quality and speed."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from npusim.cli.checkpoints import FOR_GRAPHS, Checkpoint, NewTokens, PromptTokens, given
from npusim.cli.console import console, print_json, progress_bar
from npusim.cli.options import Html, Json, ModelOptions, Threads, with_model_options
from npusim.files import read_text, reserve, write_text


@with_model_options(without=FOR_GRAPHS)
def compare(
    model: Checkpoint,
    text: Annotated[Path, Option(metavar="FILE", help="The UTF-8 text on which quality is measured.")],
    options: ModelOptions,
    tokens: Annotated[int, Option(metavar="N", help="Read at most this many tokens of the text.")] = 2048,
    window: Annotated[int, Option(metavar="N", help="Read them this many at a time.")] = 512,
    prompt_tokens: PromptTokens = None,
    new_tokens: NewTokens = None,
    threads: Threads = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Compare weight formats by size, quality and speed.

    Each --weights SCHEME is one format, and each --weights PATTERN=SCHEME applies to all of them.
    Without any, it compares int8, int4:g32, int4:g128 and int4.
    """
    from npusim import llm
    from npusim.report.llm import print_comparison

    reserve(html)
    formats = [name for entry in options.weights or () if "=" not in entry for name in entry.split(",")]
    shared = replace(options, weights=[entry for entry in options.weights or () if "=" in entry])
    with progress_bar("Reading the text") as progress:
        comparison = llm.compare(
            model,
            read_text(text),
            tokens=tokens,
            window=window,
            threads=threads,
            progress=progress,
            **given(formats=formats or None, prompt_tokens=prompt_tokens, new_tokens=new_tokens),
            **shared.arguments(),
        )
    if html:
        from npusim.report.pages.compare import compare_page

        write_text(html, compare_page(comparison))
    if json:
        print_json(comparison.to_dict())
    else:
        print_comparison(comparison, console())
