"""`crossent score`: the cross-entropy of a file of predictions."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from crossent.cli.options import EncodingOption, JsonOption, Unit, UnitOption
from crossent.cli.progress import progress_bar
from crossent.cli.render import print_json, print_note


class ScoreCommand(TyperCommand):
    """Lets `--prob a b c` stand for `--prob a --prob b --prob c`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            if spread[-2:-1] == ["--prob"] and not word.startswith("-") and not _is_file(word):
                spread.append("--prob")
            spread.append(word)
        return super().parse_args(ctx, spread)


def _is_file(word: str) -> bool:
    return os.path.exists(word) and not os.path.isdir(word)


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def score(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="CSV, TSV, Parquet, JSON Lines, .npy or .npz.")
    ],
    label: Annotated[str | None, _option("COL", "The column of true classes.")] = None,
    labels: Annotated[str | None, _option("FILE", "A second file with the labels.")] = None,
    on: Annotated[str | None, _option("COL", "The id on which a second file is joined.")] = None,
    in_order: Annotated[
        bool, typer.Option("--in-order", help="Pair two files' rows as they stand.")
    ] = False,
    prob: Annotated[list[str] | None, _option("COL ...", "The columns of predictions.")] = None,
    logits: Annotated[
        bool, typer.Option("--logits", help="The predictions are logits or log-probabilities.")
    ] = False,
    classes: Annotated[
        str | None, _option("A,B,C", "The classes, in the order of the predictions.")
    ] = None,
    positive: Annotated[
        str | None, _option("CLASS", "The class that a single column predicts.")
    ] = None,
    ignore: Annotated[
        list[str] | None, _option("LABEL", "Leave out rows with this label, such as -100.")
    ] = None,
    by: Annotated[str | None, _option("COL", "Also score each group of this column.")] = None,
    against: Annotated[
        str | None, _option("FILE", "Compare with another model on the same rows.")
    ] = None,
    plot: Annotated[
        Path | None, _option("FILE", "Draw calibration and loss by class: .png, .svg or .pdf.")
    ] = None,
    worst: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many of the costliest rows to list.")
    ] = 5,
    encoding: EncodingOption = "utf-8",
    unit: UnitOption = Unit.NATS,
    as_json: JsonOption = False,
) -> None:
    """Score predictions against their labels.

    Columns are matched to classes by name. Where that would be a guess, a message says what to
    pass.
    """
    from crossent.cli.score_report import print_report
    from crossent.evaluate import predictions

    if plot is not None:
        from crossent.cli import score_plot

        score_plot.check_path(plot)

    with progress_bar("Scoring") as progress:
        result = predictions.score(
            file,
            label=label,
            labels=labels,
            on=on,
            in_order=in_order,
            prob=prob or (),
            logits=logits,
            classes=classes.split(",") if classes else (),
            positive=positive,
            ignore=ignore or (),
            by=by,
            against=against,
            worst=worst,
            calibration=plot is not None,
            encoding=encoding,
            base=unit.base,
            progress=progress,
        )

    for note in result.notes:
        print_note(note)
    if as_json:
        print_json(result, unit=unit)
    else:
        print_report(result, unit, labels, by)
    if plot is not None:
        score_plot.draw(result, unit, Path(file).name, plot)
