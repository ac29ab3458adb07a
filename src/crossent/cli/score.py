"""`crossent score`: the cross-entropy of a file of predictions."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from crossent.cli.options import Command, EncodingOption, JsonOption, SheetOption, Unit, UnitOption
from crossent.cli.progress import progress_bar
from crossent.cli.render import print_json, print_note


class KindChoice(StrEnum):
    """The values of `--kind`."""

    PROBABILITY = "probability"
    PERCENT = "percent"
    LOGIT = "logit"
    LOG_PROBABILITY = "log-probability"
    TRUE_CLASS = "true-class"


class ScoreCommand(Command):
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


def _switch(flag: str, text: str) -> Any:
    return typer.Option(flag, help=text)


def score(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="Tables, arrays or folders, read as one; - for standard input."
        ),
    ],
    label: Annotated[str | None, _option("COL", "The column of true classes.")] = None,
    labels: Annotated[str | None, _option("FILE", "A second file with the labels.")] = None,
    on: Annotated[
        str | None, _option("COL[=COL]", "The id on which to join a second file.")
    ] = None,
    in_order: Annotated[bool, _switch("--in-order", "Pair two files' rows as they stand.")] = False,
    subset: Annotated[bool, _switch("--subset", "Some labels have no prediction.")] = False,
    repeats: Annotated[bool, _switch("--repeats", "Some labels have several.")] = False,
    prob: Annotated[list[str] | None, _option("COL ...", "The columns of predictions.")] = None,
    logits: Annotated[
        bool, _switch("--logits", "The predictions are logits or log-probabilities.")
    ] = False,
    kind: Annotated[
        KindChoice | None, typer.Option(help="What they are, whatever they look like.")
    ] = None,
    classes: Annotated[
        str | None, _option("A,B,C", "The classes, in the order of the predictions.")
    ] = None,
    positive: Annotated[
        str | None, _option("CLASS", "The class that a single column predicts.")
    ] = None,
    predicted: Annotated[
        str | None, _option("COL", "Or the column that names that class row by row.")
    ] = None,
    correct: Annotated[
        str | None, _option("COL", "Or the column that says whether the winner is right.")
    ] = None,
    class_column: Annotated[
        str | None, _option("COL", "The classes of a table with a row for each id and class.")
    ] = None,
    multi_label: Annotated[
        bool, _switch("--multi-label", "Each score answers a yes-or-no question of its own.")
    ] = False,
    class_axis: Annotated[int | None, _option("N", "The axis that holds the classes.")] = None,
    ignore: Annotated[
        list[str] | None, _option("LABEL", "Leave out rows with this label, such as -100.")
    ] = None,
    leave_out: Annotated[
        list[str] | None, _option("COL", "A column that has nothing to do with the predictions.")
    ] = None,
    weight: Annotated[str | None, _option("COL", "The column of row weights.")] = None,
    by: Annotated[str | None, _option("COL", "Also score each group of this column.")] = None,
    against: Annotated[
        list[str] | None, _option("FILE|COL", "Compare with another model; may be repeated.")
    ] = None,
    losses: Annotated[
        Path | None, _option("FILE", "Write each row's loss: .csv or .parquet.")
    ] = None,
    plot: Annotated[
        Path | None, _option("FILE", "Draw calibration and loss by class: .png, .svg or .pdf.")
    ] = None,
    worst: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many of the costliest rows to list.")
    ] = 5,
    header: Annotated[
        bool | None, _switch("--header/--no-header", "For a first row that may be either.")
    ] = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = "utf-8",
    unit: UnitOption = Unit.NATS,
    as_json: JsonOption = False,
) -> None:
    """Score predictions against their labels.

    Columns are matched to classes by name. Where that would be a guess, a message says what to
    pass.
    """
    from crossent.cli.score_report import print_report
    from crossent.evaluate.predictions import run

    if plot is not None:
        from crossent.cli import score_plot

        score_plot.check_path(plot)

    with progress_bar("Scoring") as progress:
        result = run.score(
            files,
            label=label,
            labels=labels,
            on=on,
            in_order=in_order,
            subset=subset,
            repeats=repeats,
            prob=prob or (),
            logits=logits,
            kind=None if kind is None else kind.value,
            classes=classes.split(",") if classes else (),
            positive=positive,
            predicted=predicted,
            correct=correct,
            class_column=class_column,
            multi_label=multi_label,
            class_axis=class_axis,
            ignore=ignore or (),
            leave_out=leave_out or (),
            weight=weight,
            by=by,
            against_each=against or (),
            losses=losses,
            worst=worst,
            calibration=plot is not None,
            header=header,
            sheet=sheet,
            encoding=encoding,
            base=unit.base,
            progress=progress,
        )

    for note in result.notes:
        print_note(note)
    if as_json:
        print_json({k: v for k, v in vars(result).items() if k != "losses"}, unit=unit)
    else:
        print_report(result, unit, labels, by)
    if plot is not None:
        score_plot.draw(result, unit, Path(files[0]).name, plot)
