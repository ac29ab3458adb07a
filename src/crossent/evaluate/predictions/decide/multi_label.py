"""Finds the labels and scores of multi-label data, where any number of labels may apply to a row.

With `multi_label`, it does the jobs of `labels.py` and `matching.py`. Those rely on rows that sum
to 1, which these do not, so only names can tie a score to its label.
"""

from collections import defaultdict

from crossent.evaluate.predictions.decide.labels import Labels, two_class_columns
from crossent.evaluate.predictions.decide.layout import Layout, names_of
from crossent.evaluate.predictions.decide.matching import only_score_list, which_column_set
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import (
    Affix,
    affixes,
    is_label,
    is_score,
    match_names,
    normalized,
    quoted_list,
    words,
)
from crossent.evaluate.tables.table import Table

MULTI_LABEL = choice("if a row can have any number of labels", multi_label=True)


def find_label_sets(table: Table, predictions: Table, request: Request) -> Labels:
    """Return the labels in `table`: one list column, or a column of yes or no for each label."""
    scores = _score_columns(predictions, request)
    if request.label is not None:
        columns = table.columns_named([request.label])
    else:
        columns = _possible_label_columns(table, scores, request)
    if len(columns) == 1 and _holds_lists(columns[0]):
        return Labels(table, columns, columns[0].classes if columns[0].class_names_at else None)
    if len(columns) < 2 or any(map(_holds_lists, columns)):
        raise QuestionError(
            f"found no list of labels in {table.name}, nor a column for each label",
            choice("to name the list, or the columns with commas", label=...),
        )
    if not table.has_header:
        return Labels(table, columns, None)
    return _labels_named_like_scores(table, columns, scores, are_given=request.label is not None)


def _possible_label_columns(table: Table, scores: list[Column], request: Request) -> list[Column]:
    """Return the lists that are named as labels, or else the columns that may be yes or no."""
    free = [c for c in table.columns if c not in scores and not _is_set_aside(c, request)]
    lists = [c for c in free if _holds_lists(c) and (is_label(c.name) or "tags" in words(c.name))]
    if lists or len(free) == 1:
        return lists or free
    # A second file's column with the name of a score is that score's label, whatever it holds.
    namesakes = {table.find(column.name) for column in scores if table.has_header}
    likely = {*two_class_columns(free), *namesakes}
    return [column for column in free if column in likely]


def _labels_named_like_scores(
    table: Table, columns: list[Column], scores: list[Column], *, are_given: bool
) -> Labels:
    """Return the set among `columns`, such as `y_funny, y_sad`, that most scores are named after.

    If the columns `are_given` by the user, all of them are labels, and only their names are sought.
    """
    label_names: dict[Affix, dict[Column, str]] = defaultdict(dict)
    for column in columns:
        for affix in affixes(column.name):
            label_names[affix][column] = affix.strip(column.name) or column.name
    score_names = [name for column in scores for name in column.classes or [column.name]]

    def scored_labels(affix: Affix) -> set[str]:
        matches = match_names(score_names, label_names[affix].values())
        return max(matches.values(), key=len, default=set())

    allowed = [a for a, names in label_names.items() if not are_given or len(names) == len(columns)]
    best = max(allowed, key=lambda a: (len(scored_labels(a)), len(a.prefix + a.suffix)))
    scored, chosen = scored_labels(best), label_names[best]
    if len(scored) < 2:
        if are_given:
            return Labels(table, columns, names_of(columns))
        raise QuestionError(
            f"{table.name}: no predictions are named after {quoted_list(names_of(columns))}",
            choice("to name both in the same order", label=..., prob=...),
        )
    if best.is_empty and not are_given:
        # Without an affix, only having a score tells a label from a yes-or-no feature.
        chosen = {column: name for column, name in chosen.items() if normalized(name) in scored}
    return Labels(table, list(chosen), list(chosen.values()))


def multi_label_layout(table: Table, labels: Labels, request: Request) -> Layout:
    """Return the layout of the scores: one list column, or a column for each label."""
    scores = [c for c in _score_columns(table, request) if c not in labels.columns]
    # Labels such as `{"sad": 1, "funny": 0}` have no order that scores without names could take.
    label_order = None if labels.columns[0].is_unordered else labels.classes
    if lists := [column for column in scores if column.is_list]:
        column = only_score_list(table, lists)
        indices = list(map(str, range(column.width)))
        classes = request.classes or column.classes or label_order or indices
        if column.classes and {*map(normalized, classes)} == {*map(normalized, column.classes)}:
            classes = column.classes  # The file's own names outrank a list of the same ones.
        return _checked_layout(table, [column], classes)

    wanted = labels.classes or request.classes
    matches = match_names(names_of(scores) if table.has_header else [], wanted)
    complete_sets = {}
    for affix, found in matches.items():
        if len(found) == len(wanted):
            columns = [column for column in scores if affix.strip(column.name)]
            if affix.is_empty:  # Every name has the empty affix, so only exact matches count.
                columns = [column for column in columns if normalized(column.name) in found]
            complete_sets[tuple(columns)] = affix
    if len(complete_sets) > 1:
        raise which_column_set(table, complete_sets)
    if complete_sets:
        only_set, affix = complete_sets.popitem()
        names = [affix.strip(column.name) or column.name for column in only_set]
        return _checked_layout(table, list(only_set), names)

    # Scores are paired with labels in order only if the user listed them, or they have no names.
    is_partly_matched = any(len(found) > 1 for found in matches.values())
    if is_partly_matched or (table.has_header and not request.prob):
        raise QuestionError(
            f"{table.name}: the columns {quoted_list(names_of(scores))} do not match the labels "
            f"{quoted_list(wanted or names_of(labels.columns))}",
            None if wanted else choice("to list the labels that they are for", classes=...),
            choice("to name both in the same order", label=..., prob=...),
        )
    return _checked_layout(table, scores, label_order or request.classes or names_of(scores))


def _checked_layout(table: Table, columns: list[Column], classes: list[str]) -> Layout:
    if (width := sum(column.width for column in columns)) != len(classes):
        raise ValueError(
            f"{table.name} has {width} scores a row, for the labels {quoted_list(classes)}"
        )
    if width < 2:
        raise ValueError(f"{table.name} has one score a row, so it is not multi-label")
    return Layout(columns, classes, is_multi_label=True)


def _score_columns(table: Table, request: Request) -> list[Column]:
    """Return the columns that the user names as scores, or else all that could be scores."""
    if request.prob:
        for column in (columns := table.columns_named(request.prob)):
            if column.numbers is None:
                raise ValueError(f"{table.name}: {column.name!r} does not hold numbers")
        return columns
    columns = [c for c in table.columns if c.numbers is not None and not _is_set_aside(c, request)]
    columns = [c for c in columns if c.has_fractions or (c.is_list and is_score(c.name))]
    return [column for column in columns if not is_label(column.name)] or columns


def _is_set_aside(column: Column, request: Request) -> bool:
    """Whether an option gives the column another role."""
    names = request.weight, request.by, request.on, *request.leave_out
    return normalized(column.name) in map(normalized, filter(None, names))


def _holds_lists(column: Column) -> bool:
    """Whether the cells are lists of any kind, or the text of lists."""
    return not column.texts or column.texts[0].startswith(("[", "("))
