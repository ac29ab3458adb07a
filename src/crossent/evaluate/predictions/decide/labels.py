"""Finds the labels, which are the true classes.

They are one column of classes, or else a distribution for each row (one-hot or soft labels) in a
list column or in a column for each class.
"""

from collections import defaultdict
from dataclasses import dataclass

from crossent.evaluate.predictions.decide.layout import names_of, sum_to_one
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import MOST_CHOICES, QuestionError, choice
from crossent.evaluate.tables.column import Column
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
from crossent.evaluate.tables.table import Table

# The usual ways to code two classes. A label of 0.5 is a tie, as in the result of a game.
_BINARY_CODES = [{"0", "0.5", "1"}, {"-1", "1"}, {"1", "2"}, {"no", "yes"}]


@dataclass(frozen=True)
class Labels:
    """Where the true classes are."""

    table: Table
    """The table of predictions itself, or a second one."""
    columns: list[Column]
    """This may be empty with `kind="true-class"`, which needs no labels."""
    classes: list[str] | None
    """For distributions whose columns or keys name their classes, those names in order."""

    @property
    def are_distributions(self) -> bool:
        """Whether each row has a value for every class, and not just the name of one."""
        return len(self.columns) > 1 or any(column.is_list for column in self.columns)

    def occurring_classes(self, request: Request, most_classes: int) -> set[str]:
        """Return the classes that occur, as they are spelled.

        `most_classes` is how many the scores could cover. The whole column is read only if its
        first rows show fewer than that.
        """
        if self.are_distributions or request.multi_label or not self.columns:
            width = sum(column.width for column in self.columns)
            return set(self.classes or map(str, range(width)))
        column, skipped = self.columns[0], {"", *map(normalized, request.ignore)}
        values = {value for value in column.texts if normalized(value) not in skipped}
        if len(set(map(normalized, values))) < most_classes:
            # The limit allows several spellings of each class. Any more could not all be matched.
            found = self.table.distinct(column, 4 * most_classes + 100)
            values = {value for value in found if normalized(value) not in skipped}
        if not values:
            raise ValueError(f"{self.table.name}: the column {column.name!r} holds no labels")
        # Scoring reports R's NA with its row, so it must not pass for a third class before that.
        return {value for value in values if normalized(value) not in ("na", "nan")} or values


def find_labels(table: Table, predictions: Table, request: Request) -> Labels:
    """Return the labels in `table`, which is `predictions` itself or a second file.

    Raises:
        QuestionError: If no column could hold the labels, or several could.
    """
    if request.label is not None:
        columns = table.columns_named([request.label])
        if len(columns) > 1 and any(c.numbers is None or c.is_list for c in columns):
            raise ValueError("several columns of labels must each hold one class's share")
        return _as_labels(table, columns)

    is_second_file = table is not predictions
    taken_names = [request.weight, request.on, *request.leave_out]
    if not is_second_file:
        taken_names += [request.predicted, request.correct, *request.prob]
    taken = [table.find(name) for name in taken_names if name]
    columns = [c for c in table.columns if c not in taken and (any(c.texts) or c.is_list)]

    # Each rule below is tried only if those before it leave the matter open.
    found = _named_as_labels(table, columns)
    column_sets = []
    if is_second_file or not found:
        # A class may itself be called `y` or `target`, and its column is then one of a set.
        every_set = _distribution_columns(columns, predictions, is_second_file)
        column_sets = [each for each in every_set if set(found) <= set(each)]
    if len(column_sets) == 1:
        return _as_labels(table, column_sets[0])
    if not found and is_second_file:
        found = _left_in_second_file(table, columns, predictions)
    if not found or (len(found) > 1 and is_second_file):
        found = [c for c in columns if _cells_name_score_columns(c, predictions)] or found
    scores = [c for c in predictions.columns if c.has_fractions and is_score(c.name)]
    if not found and not column_sets and len(request.prob or scores) == 1:
        found = two_class_columns(columns)
    if request.by:
        found = [column for column in found if column is not table.find(request.by)] or found

    if not found and request.kind == "true-class":
        return Labels(table, [], None)
    leaves_room_for_scores = is_second_file or len(table.columns) > 1
    if len(found) == 1 and not column_sets and leaves_room_for_scores:
        return _as_labels(table, found)
    candidates = [",".join(names_of(each)) for each in column_sets] or names_of(found)
    raise _which_labels(table, candidates)


def _named_as_labels(table: Table, columns: list[Column]) -> list[Column]:
    """Return the columns with a usual name for labels, preferring those without fractions."""

    def has_false_twin(column: Column) -> bool:
        # Beside `class_false`, the column `class_true` is one class's score.
        return table.find(normalized(column.name).replace("true", "false")) not in (None, column)

    found = [c for c in columns if is_label(c.name) and not has_false_twin(c)]
    return [column for column in found if not column.has_fractions] or found


def _left_in_second_file(table: Table, columns: list[Column], predictions: Table) -> list[Column]:
    """Return what is left of a file of labels without its ids and the columns that both share."""
    if not table.has_header and len(columns) == 1:
        return columns
    found = [column for column in columns if not is_id(column.name)]
    # Labels may be called `species_id` too, but unlike ids they repeat.
    found = found or [column for column in columns if not column.is_unique]
    return [column for column in found if predictions.find(column.name) is None] or found


def _which_labels(table: Table, candidates: list[str]) -> QuestionError:
    """Return the question for a table in which several columns could be the labels, or none."""
    if len(candidates) > 1:
        return QuestionError(
            f"{table.name}: which of {quoted_list(candidates)} holds the labels is not clear",
            *(choice("if that does", label=name) for name in candidates[:MOST_CHOICES]),
        )
    shown = [c.name if any(c.texts) or c.is_list else f"{c.name} (empty)" for c in table.columns]
    return QuestionError(
        f"found no labels in {table.name}, which has {quoted_list(shown)}",
        choice("to name their column", label=...),
        choice("to name their file", labels=...),
    )


def two_class_columns(columns: list[Column]) -> list[Column]:
    """Return the columns that could be labels of two classes, with or without ties."""

    def holds_two_classes(column: Column) -> bool:
        cells = {normalized(text) for text in set(column.texts) if text}
        are_two_words = len(cells) == 2 and column.numbers is None
        return bool(cells) and (are_two_words or any(cells <= code for code in _BINARY_CODES))

    def has_another_role(name: str) -> bool:
        return is_bookkeeping(name) or is_id(name) or is_prediction(name) or is_score(name)

    return [c for c in columns if holds_two_classes(c) and not has_another_role(c.name)]


def _as_labels(table: Table, columns: list[Column]) -> Labels:
    """Return `columns` as labels. The names of several, such as `y_cat, y_dog`, give classes."""
    if len(columns) == 1 or not table.has_header:
        return Labels(table, columns, columns[0].classes if columns[0].class_names_at else None)
    names = names_of(columns)
    shared = set.intersection(*(set(affixes(name)) for name in names))

    def ends_at_separator(affix: Affix) -> bool:
        next_to_class = affix.prefix[-1:] + affix.suffix[:1]
        return not next_to_class.isalnum() or is_label(affix.prefix)

    def preference(affix: Affix) -> tuple[bool, bool, int]:
        # The shortest of two or more characters wins: `y_gray_fox` and `y_red_fox` lose their
        # `y_`, and keep their `_fox`.
        length = len(affix.prefix + affix.suffix)
        return length == 0, length == 1, length

    affix = min(filter(ends_at_separator, shared), key=preference)
    return Labels(table, columns, [affix.strip(name) or name for name in names])


def _distribution_columns(
    columns: list[Column], predictions: Table, is_second_file: bool
) -> list[list[Column]]:
    """Return each set of columns that could be one-hot or soft labels.

    Such a set sums to 1. Its columns share an affix, as `y_cat, y_dog` do, or have the names of
    the predictions' columns, as those of a Kaggle solution do.
    """
    # `column1` is also the name that the first column of a file without a header is given.
    columns = [c for c in columns if not is_row_number(c.name) or c.name == "column1"]
    groups: dict[Affix | None, list[Column]] = defaultdict(list)
    for column in columns:
        if column.numbers is None or column.is_list:
            continue
        namesake = predictions.find(column.name) if is_second_file else None
        if namesake is not None and namesake.has_fractions:
            groups[None].append(column)
        cells = {normalized(text) for text in set(column.texts)}
        is_indicator = not column.has_fractions and cells <= {"0", "1"}
        for affix in affixes(column.name):
            is_from_model = is_score(affix.text) or is_prediction(affix.text)
            if is_label(affix.text) or (is_indicator and not is_from_model):
                groups[affix].append(column)
    distinct = {tuple(group): group for group in groups.values() if len(group) > 1}
    scores = names_of([column for column in predictions.columns if column.has_fractions])

    def is_predicted(group: list[Column]) -> bool:
        # Features can be one-hot too, but no scores are named after them.
        if is_second_file and len(group) == len(columns):
            return True
        others = [name for name in scores if is_second_file or name not in names_of(group)]
        matches = match_names(others, _as_labels(predictions, group).classes or ())
        return any(len(found) == len(group) for found in matches.values())

    return [group for group in distinct.values() if sum_to_one(group) and is_predicted(group)]


def _cells_name_score_columns(column: Column, predictions: Table) -> bool:
    """Whether most of a column's values stand in names of scores, as `cat` does in `p_cat`."""
    # The values of a column of predicted classes would match too.
    if column.numbers is not None or is_prediction(column.name):
        return False
    cells = {normalized(text) for text in set(column.texts) if text}
    numeric = [other for other in predictions.columns if other.numbers is not None]
    names = [name for other in numeric for name in other.classes or [other.name]]
    return any(len(found) > len(cells) / 2 for found in match_names(names, cells).values())
