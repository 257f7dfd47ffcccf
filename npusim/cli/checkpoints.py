"""The options that commands on a language model share."""

from typing import Annotated, Any

from typer import Argument, Option

# The shared options that a request has no use for.
FOR_GRAPHS = ("shape", "constant", "cut_input", "cut_output", "fuse_functions", "states", "calibration")

Checkpoint = Annotated[
    str, Argument(metavar="MODEL", help="A checkpoint's folder or Hugging Face name.", show_default=False)
]
PromptTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="For a checkpoint: the length of the prompt. Default: 128.")
]
NewTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="For a checkpoint: the tokens to generate. Default: 64.")
]
Batch = Annotated[
    int | None, Option(min=1, metavar="N", help="For a checkpoint: sequences at once. Default: 1.")
]
MaxPrompt = Annotated[
    int | None, Option(min=1, metavar="N", help="The longest prompt to compile for. Default: what is needed.")
]
MaxContext = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The tokens that the KV cache holds. Default: what is needed."),
]


def given(**options: object) -> dict[str, Any]:
    """The options that the user has set, so that the others keep the defaults of the Python interface."""
    return {name: value for name, value in options.items() if value is not None}
