"""The function `score`, which opens the input, decides how to read it, and scores its rows."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from numpy.typing import ArrayLike

from crossent.evaluate.predictions.decide.ambiguity import ask_if_ambiguous
from crossent.evaluate.predictions.decide.labels import find_labels
from crossent.evaluate.predictions.decide.layout import LARGEST_ROUNDING, names_of
from crossent.evaluate.predictions.decide.long_tables import one_row_per_id
from crossent.evaluate.predictions.decide.multi_label import MULTI_LABEL, find_label_sets
from crossent.evaluate.predictions.decide.reading import Reading, decide
from crossent.evaluate.predictions.other_models import (
    other_model_columns,
    read_other_file,
    read_same_file,
    score_other_model,
)
from crossent.evaluate.predictions.report import Score
from crossent.evaluate.predictions.request import Request, ScoreKind
from crossent.evaluate.predictions.scoring.comparison import PairedComparison
from crossent.evaluate.predictions.scoring.losses import LossArray, LossFile
from crossent.evaluate.predictions.scoring.metrics import Metrics
from crossent.evaluate.predictions.scoring.rows import RowReader
from crossent.evaluate.progress import Progress, no_progress
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.arrays import check_beside_labels, column_for
from crossent.evaluate.tables.files import Data, opened_files, paths_in
from crossent.evaluate.tables.headers import settle_headers
from crossent.evaluate.tables.names import quoted_list
from crossent.evaluate.tables.table import Table

Name = str | int
"""A column or a class. Numbers are allowed because data frames and labels often use them."""

# Arrays of weights or groups become columns, under names that no file is likely to have.
_WEIGHT_COLUMN, _GROUP_COLUMN = "(weight)", "(group)"


def score(
    predictions: Data,
    *,
    label: Name | Sequence[Name] | None = None,
    labels: Data | None = None,
    on: str | None = None,
    in_order: bool = False,
    subset: bool = False,
    repeats: bool = False,
    prob: Name | Sequence[Name] = (),
    logits: bool = False,
    kind: ScoreKind | None = None,
    classes: Sequence[Name] = (),
    positive: Name | None = None,
    predicted: Name | None = None,
    correct: Name | None = None,
    class_column: Name | None = None,
    multi_label: bool = False,
    class_axis: int | None = None,
    ignore: Name | Sequence[Name] = (),
    leave_out: Name | Sequence[Name] = (),
    weight: Name | ArrayLike | None = None,
    by: Name | ArrayLike | None = None,
    against: Data | None = None,
    against_each: Sequence[Data] = (),
    losses: str | os.PathLike[str] | bool | None = None,
    worst: int = 5,
    calibration: bool = False,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    base: float = math.e,
    progress: Progress = no_progress,
) -> Score:
    """Score predictions against their labels, as `crossent score` does.

    The columns are matched to the classes by name. Scores are taken for probabilities, so pass
    `logits=True` for a model's raw outputs. Note that `label` names a column, while `labels` is a
    second file or array.

    Args:
        predictions: A file, a folder or a list of them; named columns, such as a dict or a data
            frame; or an array or tensor.
        label: The column of true classes, or a column for each class of one-hot or soft labels. By
            default it is found by its name or its values.
        labels: A second file or array that holds the labels.
        on: The id on which a second file is joined, or `"A=B"` if it has two names. With
            `class_column`, it is also the id whose rows belong together.
        in_order: Pair the rows of two files by position, whatever ids they have.
        subset: Allow labels that have no prediction.
        repeats: Allow several predictions for one id, as from repeated cross-validation.
        prob: The columns of scores. By default they are found by their names.
        logits: Read the scores as logits or log-probabilities.
        kind: What the scores are, whatever they look like: "probability", "percent", "logit",
            "log-probability", or "true-class" for the probability of each row's own label.
        classes: The classes in the order of the scores, where the columns do not name them.
        positive: For a single column of scores, the class that it is for.
        predicted: For a single column of scores, the column that names that class row by row.
        correct: For a single column with the top class's score, the column that says whether that
            class is the label.
        class_column: The column of classes in a table that has a row for each id and class.
        multi_label: Read each score as the answer to a yes-or-no question of its own.
        class_axis: The axis of an array that holds the classes. By default the labels' shape tells.
        ignore: Labels whose rows are left out, such as -100 for padding.
        leave_out: Columns that have nothing to do with the predictions.
        weight: A column of row weights, or an array of them in the order of the predictions.
        by: A column by which to group the rows, or an array of groups.
        against: Another model's predictions for the same rows, or the name of their column.
        against_each: A list of several such models.
        losses: A .csv or .parquet file to which each row's loss is written, or `True` to have them
            in the result.
        worst: How many of the rows with the highest loss to report.
        calibration: Also report the bins behind the calibration error.
        header: Whether a first row that could be either is a header, and not data.
        sheet: The sheet to read from a workbook.
        encoding: The encoding of text files.
        base: The base of the logarithm: e for nats, 2 for bits.
        progress: A function that is called with the rows read and the rows expected.

    Returns:
        A `Score`, with the mean loss in `cross_entropy`, its `interval`, the accuracy and other
        figures, and how the input was read.

    Raises:
        ValueError: If a row cannot be scored, or the input can be read in more than one way. In
            that case the message lists the keywords for each reading.
        OSError: If a file cannot be opened.

    Example:
        >>> from crossent.evaluate import score
        >>> table = {"label": ["cat", "dog"], "p_cat": [0.5, 0.75], "p_dog": [0.5, 0.25]}
        >>> round(score(table, base=2).cross_entropy, 6)
        1.5
        >>> round(score([[2.0, 0.0], [0.0, 1.0]], labels=[0, 1], logits=True).cross_entropy, 6)
        0.220095
    """
    arrays = {
        name: values
        for name, values in ((_WEIGHT_COLUMN, weight), (_GROUP_COLUMN, by))
        if hasattr(values, "__len__") and not isinstance(values, str)
    }
    request = Request(
        label=",".join(_names(label)) or None,
        on=on,
        in_order=in_order,
        subset=subset,
        repeats=repeats,
        prob=_names(prob),
        logits=logits,
        kind=kind,
        classes=[name.strip() for name in _names(classes)],
        positive=_name(positive),
        predicted=_name(predicted),
        correct=_name(correct),
        class_column=_name(class_column),
        multi_label=multi_label,
        ignore=_names(ignore),
        leave_out=_names(leave_out),
        weight=_WEIGHT_COLUMN if _WEIGHT_COLUMN in arrays else _name(weight),
        by=_GROUP_COLUMN if _GROUP_COLUMN in arrays else _name(by),
    )
    others = list(against_each) if against is None else [against, *against_each]
    _check_options(request, has_second_file=labels is not None or bool(others))
    with ExitStack() as stack:
        loss_array = LossArray() if losses is True else None
        loss_file = None
        if isinstance(losses, str | os.PathLike):
            inputs = [path for data in (predictions, labels, *others) for path in paths_in(data)]
            loss_file = stack.enter_context(LossFile(Path(losses), inputs, base))

        # Open the input as tables.
        files = stack.enter_context(opened_files(encoding, sheet))
        table, label_table = files.tables(predictions, "predictions", labels, class_axis)
        table, label_table = settle_headers(table, label_table, header)
        for name, values in arrays.items():
            if not (table.has_known_order or in_order):
                problem = f"the files of {table.name} may be in another order than {name}"
                raise QuestionError(problem, choice("if they are in the same", in_order=True))
            table.attach(name, column_for(values, predictions))

        # Decide how to read the first model, whose columns cannot be those of another.
        table = one_row_per_id(table, request)
        if labels is None:
            label_table = table
        other_columns = [other_model_columns(table, other) for other in others]
        leave_out = request.leave_out + [name for names in other_columns for name in names]
        first = _read(table, label_table, replace(request, leave_out=leave_out))
        is_joined = first.pairing.order is not None
        for values in arrays.values():
            check_beside_labels(values, predictions, labels, is_joined=is_joined)
        notes = [*table.notes, *label_table.notes]

        # The other models are scored first, so that their losses are at hand for each row.
        pairs = []
        for other, names in zip(others, other_columns, strict=True):
            if names:
                second = read_same_file(first, request, names)
            else:
                other_table, _ = files.tables(other, "against", None, class_axis)
                other_table, _ = settle_headers(other_table, label_table, header)
                second = read_other_file(other_table, first, request)
            scored = score_other_model(second, request, calibration, base, progress)
            name = ",".join(names) or second.table.name
            pairs.append(PairedComparison(name, first, second, *scored))
            notes += second.table.notes

        # Score the first model in one pass.
        reader, metrics = RowReader(first, request.ignore), Metrics(first, worst, base)
        for rows in reader:
            row_losses = metrics.add(rows)
            other_losses = [pair.add(rows, row_losses) for pair in pairs]
            if loss_file:
                loss_file.add(rows, row_losses, other_losses, first.layout, reader.group_names)
            if loss_array:
                loss_array.add(rows, row_losses)
            progress(int(rows.indices[-1]) + 1, table.expected_rows)
        result = metrics.report(reader, calibration)
        notes += reader.group_notes()
        if repeats:
            notes.append("the intervals take repeated rows as independent, and are too narrow")
        comparisons = [pair.report(result, reader.group_names, base) for pair in pairs]
        return replace(
            result,
            class_column=request.class_column,
            notes=list(dict.fromkeys(notes)),
            against=comparisons[0] if comparisons else None,
            comparisons=comparisons,
            losses=loss_array.whole(result) / math.log(base) if loss_array else None,
        )


def _read(table: Table, label_table: Table, request: Request) -> Reading:
    """Return the first model's reading, or raise the question that the user must answer."""
    if request.multi_label:
        return decide(table, find_label_sets(label_table, table, request), request)
    try:
        reading = decide(table, find_labels(label_table, table, request), request)
    except ValueError as error:
        # If the table can be read only as multi-label, that is offered before the error's choices.
        if (labels := _multi_label_columns(table, label_table, request)) is None:
            raise
        problem = (
            f"{label_table.name}: {quoted_list(labels)} may hold several labels a row, or none"
        )
        raise QuestionError(problem, MULTI_LABEL, *getattr(error, "choices", ())) from None
    ask_if_ambiguous(reading, request)
    return reading


def _multi_label_columns(table: Table, label_table: Table, request: Request) -> list[str] | None:
    """Return the label columns, if the first rows read as multi-label and are not just one-hot."""
    with suppress(ValueError):
        reading = _read(table, label_table, replace(request, multi_label=True))
        for rows in itertools.islice(RowReader(reading, request.ignore), 1):
            if abs(rows.targets.sum(axis=1) - 1).max() > LARGEST_ROUNDING:
                return names_of(reading.labels.columns)
    return None


def _name(name: object) -> str | None:
    return None if name is None else str(name)


def _names(names: object) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(map(str, names))
    return [] if names is None else [str(names)]


def _check_options(request: Request, has_second_file: bool) -> None:
    """Raise a `ValueError` for options that contradict each other, before any file is opened."""
    if len(set(request.classes)) < len(request.classes):
        raise ValueError("a class is listed twice")
    if request.kind not in (None, *get_args(ScoreKind)):
        raise ValueError(f"kind must be one of {get_args(ScoreKind)}, not {request.kind!r}")
    exclusive = [request.positive, request.predicted, request.correct, request.multi_label]
    if sum(map(bool, [*exclusive, request.kind == "true-class"])) > 1:
        raise ValueError("more than one option says whose score the column holds")
    is_joined = request.subset or (request.on is not None and request.class_column is None)
    if request.in_order and (is_joined or request.repeats):
        raise ValueError("rows cannot be both joined on an id and paired in order")
    if is_joined and not has_second_file:
        raise QuestionError(
            "there is no second file to join", choice(labels=...), choice(against=...)
        )
