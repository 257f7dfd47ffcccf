"""What `run` and `estimate` share: the schedule going in, and the report coming out."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from npusim.cli.console import console, fail, print_json
from npusim.cli.options import Html, Json, ModelOptions, Texts
from npusim.cli.pairs import pairs
from npusim.errors import NpusimError
from npusim.files import reserve, write_text

if TYPE_CHECKING:
    from npusim.explore import Advice
    from npusim.ir import Graph
    from npusim.program import Program
    from npusim.schedule import Pins


@dataclass(frozen=True)
class TimingOptions:
    extent: Annotated[
        Texts, Option(metavar="NAME=N", help="The valid entries of an extent. Default: its capacity.")
    ] = None
    pin: Annotated[
        Texts,
        Option(metavar="OP:KEY=VALUE,...", help="Fix the scheduler's choices, as in fc1:m=64,buffers=2."),
    ] = None
    tiles: Annotated[Path | None, Option(metavar="FILE", help="Use this tile program as written.")] = None
    save_tiles: Annotated[Path | None, Option(metavar="FILE", help="Write the tile program, to edit it.")] = (
        None
    )
    explain: Annotated[
        Texts, Option(metavar="OP", help="Show an op's tiling, the sum behind its cycles and its limit.")
    ] = None
    advise: Annotated[
        bool,
        Option("--advise", help="Try changes to the chip, the format and the lowering, and list the best."),
    ] = False
    trace: Annotated[Path | None, Option(metavar="FILE.json", help="Write a timeline for Perfetto.")] = None
    max_cycles: Annotated[
        int | None, Option(min=0, metavar="N", help="Exit with 1 above this many cycles.")
    ] = None
    html: Html = None
    json: Json = False

    def reserve(self) -> None:
        reserve(self.save_tiles, self.trace, self.html)

    def extents(self) -> dict[str, int]:
        bound = dict(pairs(self.extent, "--extent", "tokens=17"))
        try:
            return {name: int(text) for name, text in bound.items()}
        except ValueError:
            raise NpusimError("--extent takes a whole number, as in tokens=17") from None

    def pins(self) -> "Pins":
        from npusim.schedule import parse_pins

        return parse_pins(self.pin or ())

    def compile(self, graph: "Graph", options: ModelOptions) -> "Program":
        return options.compile(graph, pins=self.pins(), tiles=self.tiles)

    def advice(self, model: "str | Graph", **options: Any) -> "list[Advice] | None":
        """It takes several estimates, so it is made only on request, and for a page."""
        if not (self.advise or self.html):
            return None
        from npusim.explore import advise

        return advise(model, **options, pins=self.pins())

    def show(self, program: "Program", model: str, graph: "Graph", options: ModelOptions) -> list[str]:
        """Prints the report and writes the files that were asked for. Gives the checks that fail."""
        from npusim.report import print_report

        extents = self.extents()
        report = program.estimate(extents)
        explanations = [program.explain(op, extents) for op in self.explain or ()]
        if self.save_tiles:
            write_text(self.save_tiles, str(program.tiles))
        self.write_trace(lambda: program.trace(extents))
        plugin = [options.plugins] if options.plugin else []
        arguments = options.arguments() | {"plugin": plugin, "tiles": self.tiles}
        advice = self.advice(graph, baseline=program, extents=extents, **arguments)
        if self.html:
            from npusim.report.pages import report_page

            write_text(self.html, report_page(report, Path(model).name, (), advice, explanations))
        self.print(
            report.to_dict(), explanations, advice, lambda: print_report(report, console(), Path(model).name)
        )
        return self.over_budget(report.cycles)

    def write_trace(self, trace: Callable[[], dict[str, Any]]) -> None:
        import msgspec

        if self.trace:
            write_text(self.trace, msgspec.json.encode(trace()).decode())

    def over_budget(self, cycles: int) -> list[str]:
        if self.max_cycles is None or cycles <= self.max_cycles:
            return []
        return [f"the model takes {cycles:,} cycles, and --max-cycles allows {self.max_cycles:,}"]

    def print(
        self,
        data: dict[str, Any],
        explanations: list[str],
        advice: "list[Advice] | None",
        print_tables: Callable[[], None],
    ) -> None:
        if self.json:
            data |= {"explanations": explanations} if explanations else {}
            print_json(data | ({"advice": advice} if self.advise else {}))
            return
        if explanations:
            from npusim.report.units import printable

            print("\n".join(map(printable, "\n\n".join(explanations).split("\n"))))
        else:
            print_tables()
        if self.advise:
            from npusim.report.advice import print_advice

            print_advice(advice or [], console())


def exit_on(failures: list[str]) -> None:
    for failure in failures:
        fail(failure, "failed")
    if failures:
        raise Exit(1)
