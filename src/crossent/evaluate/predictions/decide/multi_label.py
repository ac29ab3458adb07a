"""Multi-label predictions: which columns hold each label's yes or no, and which its score."""

from collections import defaultdict

from crossent.evaluate.predictions.decide.labels import Labels, two_class_columns
from crossent.evaluate.predictions.decide.layout import Layout, names_of
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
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
from crossent.evaluate.tables.table import Column, Table

MULTI_LABEL = choice("if a row can have any number of labels", multi_label=True)


def find_label_sets(table: Table, predictions: Table, request: Request) -> Labels:
    """A list column, or a column of yes or no for each label, in `table`."""
    scores = _score_columns(predictions, request)
    if request.label is not None:
        columns = table.columns_named([request.label])
    else:
        free = [c for c in table.columns if c not in scores and not _is_set_aside(c, request)]
        named = [
            c for c in free if _holds_lists(c) and (is_label(c.name) or "tags" in words(c.name))
        ]
        # A column that is named as a score is its label, whatever it holds.
        twins = {table.find(column.name) for column in scores if table.has_header}
        likely = {*two_class_columns(free), *twins}
        columns = named or (free if len(free) == 1 else [c for c in free if c in likely])
    if len(columns) == 1 and _holds_lists(columns[0]):
        return Labels(table, columns, columns[0].classes if columns[0].keys else None)
    if len(columns) < 2 or any(map(_holds_lists, columns)):
        problem = f"found no list of labels in {table.name}, nor a column for each label"
        raise QuestionError(
            problem, choice("to name the list, or the columns with commas", label=...)
        )
    if not table.has_header:
        return Labels(table, columns, None)

    sets: dict[Affix, dict[Column, str]] = defaultdict(dict)
    for column in columns:
        for affix in affixes(column.name):
            sets[affix][column] = affix.strip(column.name) or column.name
    score_names = [name for column in scores for name in column.classes or [column.name]]

    def fit(affix: Affix) -> tuple[int, int]:
        found = match_names(score_names, sets[affix].values()).values()
        return max(map(len, found), default=0), len(affix.prefix + affix.suffix)

    whole = [affix for affix in sets if request.label is None or len(sets[affix]) == len(columns)]
    if fit(best := max(whole, key=fit))[0] < 2:
        if request.label is None:
            problem = (
                f"{table.name}: no predictions are named after {quoted_list(names_of(columns))}"
            )
            raise QuestionError(
                problem, choice("to name both in the same order", label=..., prob=...)
            )
        return Labels(table, columns, names_of(columns))
    chosen = sets[best]
    if request.label is None and not any(best):  # Nothing but a score tells a label from a feature.
        predicted = max(match_names(score_names, chosen.values()).values(), key=len)
        chosen = {column: name for column, name in chosen.items() if normalized(name) in predicted}
    return Labels(table, list(chosen), list(chosen.values()))


def multi_label_layout(table: Table, labels: Labels, request: Request) -> Layout:
    """A list column of scores, or a column for each label."""
    scores = [c for c in _score_columns(table, request) if c not in labels.columns]
    lists = [column for column in scores if column.is_list]
    if len(lists := [c for c in lists if is_score(c.name)] or lists) > 1:
        ways = [choice(prob=[column.name]) for column in lists[:4]]
        raise QuestionError(f"{table.name} has several lists of numbers", *ways)
    if lists:
        positions = list(map(str, range(lists[0].width)))
        classes = request.classes or lists[0].classes or labels.classes or positions
        return _checked(table, lists, classes)

    wanted = labels.classes or request.classes
    matches = match_names(names_of(scores) if table.has_header else [], wanted)
    sets = {
        tuple(
            c for c in scores if (own := a.strip(c.name)) and (any(a) or normalized(own) in found)
        ): a
        for a, found in matches.items()
        if len(found) == len(wanted)
    }
    if len(sets) > 1:
        ways = [choice(prob=names_of(columns)) for columns in list(sets)[:4]]
        raise QuestionError(f"{table.name} has several sets of predictions", *ways)
    for columns, affix in sets.items():
        return _checked(table, list(columns), [affix.strip(c.name) or c.name for c in columns])
    if any(len(found) > 1 for found in matches.values()) or not (
        request.prob or not table.has_header
    ):
        raise QuestionError(
            f"{table.name}: the columns {quoted_list(names_of(scores))} do not match the labels "
            f"{quoted_list(wanted or names_of(labels.columns))}",
            choice("to name both in the same order", label=..., prob=...),
        )
    return _checked(table, scores, wanted or names_of(scores))


def _checked(table: Table, columns: list[Column], classes: list[str]) -> Layout:
    if (width := sum(column.width for column in columns)) != len(classes):
        raise ValueError(
            f"{table.name} has {width} scores a row, for the labels {quoted_list(classes)}"
        )
    if width < 2:
        raise ValueError(f"{table.name} has one score a row, so it is not multi-label")
    return Layout(columns, classes, is_multi_label=True)


def _score_columns(table: Table, request: Request) -> list[Column]:
    if request.prob:
        for column in (columns := table.columns_named(request.prob)):
            if column.numbers is None:
                raise ValueError(f"{table.name}: {column.name!r} does not hold numbers")
        return columns
    columns = [c for c in table.columns if c.numbers is not None and not _is_set_aside(c, request)]
    columns = [c for c in columns if c.has_fractions or (c.is_list and is_score(c.name))]
    return [column for column in columns if not is_label(column.name)] or columns


def _is_set_aside(column: Column, request: Request) -> bool:
    names = request.weight, request.by, request.on, *request.leave_out
    return normalized(column.name) in map(normalized, filter(None, names))


def _holds_lists(column: Column) -> bool:
    """Of anything, and as text too."""
    return not column.texts or column.texts[0].startswith(("[", "("))
