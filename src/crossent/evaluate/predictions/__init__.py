"""The cross-entropy of a file of predictions."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from crossent.evaluate.predictions.comparison import check_same_labels, compare
from crossent.evaluate.predictions.joining import Join, join_rows
from crossent.evaluate.predictions.labels import find_label_column, label_values
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.run import Run
from crossent.evaluate.predictions.sources import Data, open_source
from crossent.evaluate.predictions.sources.base import Source
from crossent.evaluate.progress import Progress, no_progress


def score(
    predictions: Data,
    *,
    label: str | None = None,
    labels: Data | None = None,
    on: str | None = None,
    in_order: bool = False,
    prob: str | Sequence[str] = (),
    logits: bool = False,
    classes: Sequence[str | int] = (),
    positive: str | int | None = None,
    ignore: Sequence[str | int] = (),
    by: str | None = None,
    against: Data | None = None,
    worst: int = 5,
    calibration: bool = False,
    encoding: str = "utf-8",
    base: float = math.e,
    progress: Progress = no_progress,
) -> Score:
    """Score predictions against their labels. Each option is the flag of the same name.

    Args:
        predictions: A CSV, Parquet, JSON Lines, .npy or .npz file, named columns, or an array.
        label: The column of true classes, if its name does not give it away.
        labels: A second file or array that holds the labels.
        on: The id on which a second file is joined.
        in_order: Pair the rows of two files as they stand, whatever ids they have.
        prob: The columns of predictions, if they cannot be told from the labels.
        logits: The predictions are logits or log-probabilities.
        classes: The classes in the order of the predictions, where these do not name them.
        positive: The class that a single column predicts.
        ignore: Labels whose rows are left out, such as -100.
        by: A column by which to group the rows.
        against: Another model's predictions for the same rows, read with the same options.
        worst: How many of the costliest rows to report.
        calibration: Also compare the predicted probabilities with what happened.
        encoding: The encoding of text files.
        base: The base of the logarithm.
        progress: Called with the rows read and the rows expected.

    Raises:
        ValueError: If a row cannot be scored, or the files can be read in more than one way.
    """
    request = Request(
        label=label,
        on=on,
        in_order=in_order,
        prob=[prob] if isinstance(prob, str) else list(prob),
        logits=logits,
        classes=[str(name).strip() for name in classes],
        positive=None if positive is None else str(positive),
        ignore=[str(name) for name in ignore],
        by=by,
        worst=worst,
        calibration=calibration,
    )
    if len(set(request.classes)) < len(request.classes):
        raise ValueError("--classes names a class twice")
    if on is not None and (in_order or (labels is None and against is None)):
        raise ValueError(
            "--on joins a second file: use it with --labels or --against, without --in-order"
        )

    with ExitStack() as stack:
        source = label_source = stack.enter_context(
            open_source(predictions, "predictions", encoding)
        )
        if labels is not None:
            label_source = stack.enter_context(open_source(labels, "labels", encoding, source))
        if by is not None and label_source.find(by) is None:
            source.column(by)  # refuses a column that neither file has
        column = find_label_column(label_source, source, request)

        def run(file: Source, request: Request) -> Run:
            join = Join()
            if file is not label_source:
                join = join_rows(file, label_source, column, request)
            if file is not source:
                check_same_labels(file, label_source, column, join)

            def attempt(values: set[str]) -> Run:
                run = Run(file, label_source, column, join, values, request, base)
                run.run(progress, keep_losses=against is not None)
                return run

            # The labels of the first rows nearly always settle the columns, which saves a pass.
            seen = None
            try:
                return attempt(seen := label_values(label_source, column, request))
            except ValueError:
                if label_source.head_is_all:
                    raise
                # Room for several spellings of each class; any more labels cannot match.
                most = 4 * sum(candidate.width for candidate in file.columns) + 100
                if (values := label_values(label_source, column, request, most)) == seen:
                    raise
            return attempt(values)

        first = run(source, request)
        result = first.report()
        if against is None:
            return result
        other = stack.enter_context(open_source(against, "against", encoding))
        second = run(other, replace(request, worst=0, calibration=False))
        comparison = compare(first.losses(), second.losses(), second.report(), other.name, base)
        notes = list(dict.fromkeys([*result.notes, *other.notes]))
        return replace(result, against=comparison, notes=notes)
