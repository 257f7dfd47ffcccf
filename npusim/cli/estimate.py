"""`npusim estimate`: cycles without values."""

from npusim.cli.console import console, print_json
from npusim.cli.options import Json, Model, ModelOptions, with_model_options


@with_model_options()
def estimate(model: Model, options: ModelOptions, json: Json = False) -> None:
    """Report a model's cycles on a target. It needs no weights."""
    from npusim.report import print_report

    report = options.compile(options.load(model)).estimate()
    if json:
        print_json(report.to_dict())
    else:
        print_report(report, console(), title=model)
