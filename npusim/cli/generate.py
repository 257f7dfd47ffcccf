"""`npusim generate`: a language model's reply, and how fast the target would give it."""

import re
import sys
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from npusim.cli.checkpoints import FOR_GRAPHS, Checkpoint, MaxContext, MaxPrompt
from npusim.cli.console import console, fail, print_json, progress_bar
from npusim.cli.options import Json, ModelOptions, Threads, with_model_options
from npusim.errors import NpusimError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_model_options(without=FOR_GRAPHS)
def generate(
    model: Checkpoint,
    options: ModelOptions,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="What to say to the model.")] = None,
    token_ids: Annotated[
        str | None, Option(metavar="1,2,3", help="A prompt of token ids, which needs no tokenizer.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="Stop after this many tokens.")] = 64,
    min_new_tokens: Annotated[int, Option(min=0, metavar="N", help="Do not end before this many.")] = 0,
    temperature: Annotated[float, Option(metavar="T", help="Above 0, sample. 0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(metavar="P", help="Sample from the likeliest tokens of this mass.")] = 1.0,
    seed: Annotated[int, Option(metavar="N", help="The seed of sampling.")] = 0,
    max_prompt: MaxPrompt = None,
    max_context: MaxContext = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Generate text, with first-token time and tokens per second on a target."""
    from npusim.llm import load

    start = _prompt(prompt, token_ids)
    with ExitStack() as waiting:

        def show(piece: str) -> None:
            waiting.close()
            print(_harmless(piece), end="", flush=True)

        llm = load(
            model,
            max_prompt=max_prompt,
            max_context=max_context,
            progress=waiting.enter_context(progress_bar("Preparing weights")),
            **options.arguments(),
        )
        reply = llm.generate(
            start, max_new_tokens, min_new_tokens, threads,
            chat=not raw, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed,
            stream=None if json else show,
        )  # fmt: skip
    if json:
        print_json(
            {"text": reply.text, "token_ids": reply.token_ids, "stop": reply.stop}
            | ({"routing": reply.routing.to_dict()} if reply.routing else {})
            | reply.estimate.to_dict()
        )
        return
    from npusim.report.llm import print_speed

    print(",".join(map(str, reply.token_ids)) if reply.text is None else "", end="\n\n")
    if reply.stop == "max_context":
        fail("the reply stops because the context is full; a larger --max-context lets it go on", "note")
    print_speed(reply.estimate, console(), model, notes=True, used=reply.routing)


def _prompt(text: str | None, token_ids: str | None) -> str | list[int]:
    if text is not None and token_ids is None:
        return text
    if token_ids is None or text is not None:
        raise NpusimError("give either --prompt TEXT or --token-ids 1,2,3")
    try:
        return [int(token) for token in token_ids.replace(",", " ").split()]
    except ValueError:
        raise NpusimError(f"--token-ids {token_ids}: expected whole numbers, as in 1,2,3") from None


def _harmless(text: str) -> str:
    """Spells out what a terminal would obey, and what it cannot show. Line breaks and tabs stay."""
    text, encoding = _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text), sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)
