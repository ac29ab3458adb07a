"""Finds the labels: a column of classes, or a list or set of columns with each class's share."""

from collections import defaultdict
from dataclasses import dataclass

from crossent.evaluate.predictions.decide.layout import names_of, sum_to_one
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.names import (
    Affix,
    affixes,
    is_bookkeeping,
    is_id,
    is_label,
    is_prediction,
    is_row_number,
    is_score,
    match_names,
    normalized,
    quoted_list,
)
from crossent.evaluate.tables.table import Column, Table

_CODES = [{"0", "0.5", "1"}, {"-1", "1"}, {"1", "2"}, {"no", "yes"}]


@dataclass(frozen=True)
class Labels:
    """Where the true classes are."""

    table: Table
    columns: list[Column]
    """There may be none beside the probability of each row's own label."""
    classes: list[str] | None
    """Of shares that name theirs, in their order."""

    @property
    def are_distributions(self) -> bool:
        return len(self.columns) > 1 or any(column.is_list for column in self.columns)

    def values(self, request: Request, room: int) -> set[str]:
        """The classes that occur, where the predictions have `room` for so many at most."""
        if self.are_distributions or request.multi_label or not self.columns:
            return set(self.classes or map(str, range(sum(c.width for c in self.columns))))
        column, skipped = self.columns[0], {"", *map(normalized, request.ignore)}
        values = {value for value in column.texts if normalized(value) not in skipped}
        if len(set(map(normalized, values))) < room:
            # Each class may have several spellings; any more labels cannot match.
            found = self.table.distinct(column, 4 * room + 100)
            values = {value for value in found if normalized(value) not in skipped}
        if not values:
            raise ValueError(f"{self.table.name}: the column {column.name!r} holds no labels")
        # R's NA is reported with its row, and must not pass for a third class before that.
        return {value for value in values if normalized(value) not in ("na", "nan")} or values


def find_labels(table: Table, predictions: Table, request: Request) -> Labels:
    """The labels in `table`, which is `predictions` itself or a second file."""
    if request.label is not None:
        columns = table.columns_named([request.label])
        if len(columns) > 1 and any(c.numbers is None or c.is_list for c in columns):
            raise ValueError("several columns of labels must each hold one class's share")
        return _labels(table, columns)
    is_apart = table is not predictions
    names = [request.weight, request.on, *request.leave_out]
    names += [] if is_apart else [request.predicted, request.correct, *request.prob]
    taken = [table.find(name) for name in names if name]
    columns = [c for c in table.columns if c not in taken and (any(c.texts) or c.is_list)]

    found = [column for column in columns if is_label(column.name)]
    # A class may be called `y` or `target` too, and `class_true` may stand beside `class_false`.
    found = [
        c for c in found if table.find(normalized(c.name).replace("true", "false")) in (None, c)
    ]
    found = [column for column in found if not column.has_fractions] or found
    shares = _share_columns(columns, predictions, is_apart) if is_apart or not found else []
    shares = [s for s in shares if set(found) <= set(s)]
    if len(shares) == 1:
        return _labels(table, shares[0])
    if not found and is_apart:
        found = [column for column in columns if not is_id(column.name)]
        found = found or [column for column in columns if len({*column.texts}) < len(column.texts)]
        found = [c for c in found if predictions.find(c.name) is None] or found
        found = columns if not table.has_header and len(columns) == 1 else found
    if not found or (len(found) > 1 and is_apart):
        found = [c for c in columns if _names_columns(c, predictions)] or found
    scores = [c for c in predictions.columns if c.has_fractions and is_score(c.name)]
    if not found and not shares and len(request.prob or scores) == 1:
        found = two_class_columns(columns)
    found = [c for c in found if not request.by or c is not table.find(request.by)] or found
    if not found and request.kind == "true-class":
        return Labels(table, [], None)
    if len(found) == 1 and not shares and len(table.columns) + is_apart > 1:
        return _labels(table, found)
    if len(options := [",".join(names_of(group)) for group in shares] or names_of(found)) > 1:
        problem = f"{table.name}: which of {quoted_list(options)} holds the labels is not clear"
        raise QuestionError(problem, *(choice("if that does", label=name) for name in options[:4]))
    shown = [c.name + " (empty)" * (not any(c.texts) and not c.is_list) for c in table.columns]
    raise QuestionError(
        f"found no labels in {table.name}, which has {quoted_list(shown)}",
        choice("to name their column", label=...),
        choice("to name their file", labels=...),
    )


def two_class_columns(columns: list[Column]) -> list[Column]:
    """The columns that may be labels of two classes, with or without ties."""
    return [
        column
        for column in columns
        if (cells := {normalized(text) for text in set(column.texts) if text})
        and ((len(cells) == 2 and column.numbers is None) or any(cells <= c for c in _CODES))
        and not any(test(column.name) for test in (is_bookkeeping, is_id, is_prediction, is_score))
    ]


def _labels(table: Table, columns: list[Column]) -> Labels:
    if len(columns) == 1 or not table.has_header:
        return Labels(table, columns, columns[0].classes if columns[0].keys else None)
    names = names_of(columns)
    shared = set.intersection(*(set(affixes(name)) for name in names))
    # The longest that ends at a separator: `y_` of `y_gray_fox` and `y_red_fox` needs no `_fox`.
    marked = [
        a for a in shared if not (a.prefix[-1:] + a.suffix[:1]).isalnum() or is_label(a.prefix)
    ]
    affix = min(marked, key=lambda a: (not any(a), len(a.prefix + a.suffix) < 2, len("".join(a))))
    return Labels(table, columns, [affix.strip(name) or name for name in names])


def _share_columns(columns: list[Column], predictions: Table, is_apart: bool) -> list[list[Column]]:
    """Sets of columns such as `y_cat, y_dog`, or those of a Kaggle solution file."""
    columns = [c for c in columns if not is_row_number(c.name) or c.name == "column1"]
    groups: dict[tuple[Affix, bool], list[Column]] = defaultdict(list)
    for column in (c for c in columns if c.numbers is not None and not c.is_list):
        twin = predictions.find(column.name) if is_apart else None
        if twin is not None and twin.has_fractions:
            groups[Affix("", ""), False].append(column)
        is_indicator = not column.has_fractions and {normalized(t) for t in {*column.texts}} <= {
            "0",
            "1",
        }
        for affix in affixes(column.name):
            text = " ".join(affix)
            if is_label(text) or (is_indicator and not is_score(text) and not is_prediction(text)):
                groups[affix, True].append(column)
    sets = {tuple(group): group for group in groups.values() if group[1:] and sum_to_one(group)}
    # Features can be one-hot too, but no predictions are named after them.
    scores = names_of([column for column in predictions.columns if column.has_fractions])
    return [
        group
        for group in sets.values()
        if (is_apart and len(group) == len(columns))
        or any(
            len(found) == len(group)
            for found in match_names(
                (name for name in scores if is_apart or name not in names_of(group)),
                _labels(predictions, group).classes or (),
            ).values()
        )
    ]


def _names_columns(column: Column, predictions: Table) -> bool:
    """Whether a column's cells are the names of other columns, and it is no predicted class."""
    if column.numbers is not None or is_prediction(column.name):
        return False
    cells = {normalized(text) for text in set(column.texts) if text}
    numeric = [other for other in predictions.columns if other.numbers is not None]
    names = [name for other in numeric for name in other.classes or [other.name]]
    return any(2 * len(found) > len(cells) for found in match_names(names, cells).values())
