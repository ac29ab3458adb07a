"""Finds the columns of scores, and matches each to a class by its name.

One model's columns share an affix around the class, as `p_cat` and `p_dog` do. So the search is for
the affix that turns the most labels into names of columns.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from crossent.evaluate.predictions.decide.layout import (
    LARGEST_ROUNDING,
    Layout,
    names_of,
    sum_to_one,
)
from crossent.evaluate.predictions.decide.single_column import could_be_binary
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import MOST_CHOICES, QuestionError, choice
from crossent.evaluate.tables.column import Column, first_rows
from crossent.evaluate.tables.names import (
    Affix,
    are_numbered,
    as_number,
    distinctive_words,
    is_id,
    is_prediction,
    is_score,
    match_names,
    naturally_sorted,
    normalized,
    quoted_list,
    words,
)
from crossent.evaluate.tables.table import Table

# Every subset of up to this many columns is tried, which is at most 1,024 sums.
_MOST_COLUMNS_TO_COMBINE = 10


def choose_layout(table: Table, free: list[Column], labels: set[str], request: Request) -> Layout:
    """Return the layout of the scores for the classes in `labels`.

    `free` are the columns that have no other role. If there is only one score in each row, the
    layout has no classes yet, and `single_column_layout` completes it.
    """
    if request.prob:
        return _layout_of(table, table.columns_named(request.prob), free, labels, request)
    numeric = [column for column in free if column.numbers is not None]
    scalars = [column for column in numeric if not column.is_list]
    lists = [column for column in numeric if column.is_list]
    non_ids = [column for column in scalars if not is_id(column.name) or column.has_fractions]
    are_logits = request.is_logarithmic
    if request.kind == "true-class":
        return _only_score_column(table, non_ids, labels, request)

    wanted = set(map(normalized, request.classes or labels))
    matches = match_names(names_of(scalars) if table.has_header else [], wanted)
    most_matched = max(map(len, matches.values()), default=0)
    # One affix finds the most labels, unless the table holds several models or kinds of score.
    best = {}
    for affix in (affix for affix, found in matches.items() if len(found) == most_matched):
        layout = _layout_for_affix(table, scalars, affix, wanted, request)
        if len(layout.columns) > 1 and (are_logits or not _are_features(affix, layout, numeric)):
            best[affix] = layout

    # The readings below go from the best supported to the least.
    if best and most_matched == len(wanted):
        affix = _choose_affix(table, best, are_logits)
        if are_logits and not request.classes:
            _check_for_unmatched_logits(table, non_ids + lists, affix, best[affix])
            _check_for_two_models(table, affix, best[affix])
        return best[affix]
    if lists:
        fitting = [c for c in lists if sum_to_one([c]) != are_logits and c.has_fractions] or lists
        return _layout_of(table, [only_score_list(table, fitting)], free, labels, request)
    if request.classes and len(request.classes) == len(non_ids):
        return _layout_of(table, non_ids, free, labels, request)
    for layout in best.values():
        # Some labels have no column, and scoring will report the first of them with its row.
        is_plausible = most_matched > 1 if are_logits else sum_to_one(layout.columns)
        if is_plausible:
            return layout
    if len(non_ids) > 1 and not table.has_header:
        return _layout_of(table, non_ids, free, labels, request)
    return _only_score_column(table, non_ids, labels, request)


def only_score_list(table: Table, lists: list[Column]) -> Column:
    """Return the one list column, or the one that is named as scores. Otherwise ask which."""
    found = [column for column in lists if is_score(column.name)] or lists
    if len(found) > 1:
        choices = [choice(prob=[column.name]) for column in found[:MOST_CHOICES]]
        raise QuestionError(f"{table.name} has several lists of numbers", *choices)
    return found[0]


def which_column_set(table: Table, sets: Iterable[Sequence[Column]]) -> QuestionError:
    """Return the question for a table that has several whole sets of scores."""
    choices = [choice(prob=names_of(columns)) for columns in list(sets)[:MOST_CHOICES]]
    return QuestionError(f"{table.name} has several sets of predictions", *choices)


def _only_score_column(
    table: Table, columns: list[Column], labels: set[str], request: Request
) -> Layout:
    """Return a layout of the only column that can hold scores. Ask if there is not just one."""
    found = [column for column in columns if column.has_fractions]
    if request.kind in (None, "probability", "true-class") and not request.logits:
        found = [column for column in found if _is_mostly_from_0_to_1(column)] or found
    # Whole numbers of only two values are flags, such as `acc`, unless they are named as scores.
    found = found or [c for c in columns if len(set(c.texts)) > 2 or is_score(c.name)]
    if not found and (request.logits or not table.has_header):
        found = columns
    if len(found) == 1:
        return Layout(found, [])
    if not found:
        raise QuestionError(
            f"{table.name} has no column of probabilities or logits beside its labels",
            choice("if the labels are in another file", labels=...),
        )

    names, classes = names_of(found), sorted(labels)
    by_hand = choice("for a column a class, and their classes in order", prob=..., classes=...)
    seems_a_column_per_class = sum_to_one(found) or not could_be_binary(labels)
    if seems_a_column_per_class and request.kind != "true-class":
        choices = [by_hand]
        if len(classes) == len(names) == 2:
            choices = [
                choice(f"if {names[0]!r} is {order[0]!r}", prob=names, classes=order)
                for order in (classes, classes[::-1])
            ]
        problem = f"the columns {quoted_list(names)} do not match the labels {quoted_list(classes)}"
        raise QuestionError(f"{table.name}: {problem}", *choices)
    choices = [choice("if that is", prob=[name]) for name in names[:MOST_CHOICES]]
    problem = f"which of {quoted_list(names)} is the prediction is not clear"
    raise QuestionError(f"{table.name}: {problem}", *choices, by_hand)


def _is_mostly_from_0_to_1(column: Column) -> bool:
    values = first_rows([column])
    return bool(np.mean(abs(values - 0.5) <= 0.5) > 0.5)


def _layout_of(
    table: Table, columns: list[Column], free: list[Column], labels: set[str], request: Request
) -> Layout:
    """Return the layout of columns that are known to hold the scores.

    Their classes come from their names, or else from the user's list, or else are 0, 1, 2, ...
    """
    for column in columns:
        if columns.count(column) > 1 or column not in free:
            raise ValueError(f"the column {column.name!r} is given twice")
        if column.numbers is None:
            first = next((text for text in column.texts if as_number(text) is None), "")
            raise ValueError(f"{table.name}: {column.name!r} holds {first!r}, not numbers")
        if column.is_list and len(columns) > 1:
            raise ValueError(f"{column.name!r} is a list of all classes, so give it alone")
    if (width := sum(column.width for column in columns)) == 1:
        return Layout(columns, [])

    is_list = len(columns) == 1
    names = names_of(columns) if table.has_header and not is_list else columns[0].classes or []
    named_classes, matched = _classes_in_names(names, set(request.classes) or labels)
    if request.classes:
        if len(request.classes) != width:
            count = len(request.classes)
            raise ValueError(f"{count} classes are listed, but {table.name} predicts {width}")
        if matched != width:
            if not is_list and not request.prob:
                columns = _in_listed_order(table, columns, request)
            return Layout(columns, request.classes, is_named=False)
        if list(map(normalized, named_classes)) != list(map(normalized, request.classes)):
            table.notes.append("the columns are matched to the classes by name, and not in order")
        return Layout(columns, named_classes)

    # A file may name its classes and still give each label as an index into them.
    indices = [str(index) for index in range(width)]
    are_labels_indices = is_list and set(map(normalized, labels)) <= set(indices)
    if matched and not (are_labels_indices and matched < len(labels)):
        return Layout(columns, named_classes)
    if columns[0].is_unordered or all(as_number(label) is None for label in labels):
        scores = quoted_list(names) or f"its {width} predictions"
        raise QuestionError(
            f"{table.name} does not say which of {scores} is which of the labels "
            f"{quoted_list(sorted(labels))}",
            choice("to list the labels in the predictions' order", classes=...),
        )
    return Layout(columns, indices, is_named=False)


def _in_listed_order(table: Table, columns: list[Column], request: Request) -> list[Column]:
    """Return columns in the order of the user's classes. Ask if they are like `p_1, p_0`."""
    names = names_of(columns)
    if not are_numbered(names) or names == (by_number := naturally_sorted(names)):
        return columns
    if request.follows_numbers:
        return table.columns_named(by_number)
    raise QuestionError(
        f"{table.name}: {quoted_list(names)} are not in the order of their numbers",
        choice("if the classes follow the numbers", prob=by_number),
        choice("if they follow the columns", prob=names),
    )


def _classes_in_names(names: list[str], labels: set[str]) -> tuple[list[str], int]:
    """Return the names without their best affix, and how many labels are found among them."""
    if not (matches := match_names(names, labels)):
        return names, 0
    affix = max(matches, key=lambda a: (len(matches[a]), -len(a.prefix + a.suffix)))
    return [affix.strip(name) or name for name in names], len(matches[affix])


def _layout_for_affix(
    table: Table, columns: list[Column], affix: Affix, wanted: set[str], request: Request
) -> Layout:
    """Return the columns that `affix` makes from the `wanted` classes, and any that they lack."""
    class_of = {column: affix.strip(column.name) for column in columns}
    chosen = {column for column, name in class_of.items() if name and normalized(name) in wanted}
    if chosen and not request.is_logarithmic:
        others = [column for column in columns if column not in chosen]
        same_affix = {column for column in others if class_of[column] and not affix.is_empty}
        total = 100 if request.kind == "percent" else 1
        chosen.update(_completing_columns(table, list(chosen), others, same_affix, total))
    ordered = [column for column in columns if column in chosen]
    return Layout(ordered, [class_of[column] or column.name for column in ordered])


def _completing_columns(
    table: Table, matched: list[Column], others: list[Column], same_affix: set[Column], total: int
) -> list[Column]:
    """Return those of `others` that bring the rows of `matched` closest to summing to `total`.

    They are the scores of classes that never occur among the labels, which no name can find.
    """
    with np.errstate(invalid="ignore"):  # The sum has inf - inf if these turn out to be logits.
        gap = np.nan_to_num(1 - first_rows(matched).sum(axis=1) / total, posinf=0, neginf=0)
    values = {c: np.nan_to_num(first_rows([c])[:, 0] / total, posinf=2, neginf=-1) for c in others}
    fitting = [
        column
        for column, cells in values.items()
        if np.mean((cells >= 0) & (cells <= gap + LARGEST_ROUNDING)) > 0.5
    ]
    zeros = [column for column in fitting if not values[column].any()]
    fitting = [column for column in fitting if column not in zeros]

    subsets: list[Sequence[Column]] = [[], [c for c in fitting if c in same_affix], fitting]
    if len(fitting) <= _MOST_COLUMNS_TO_COMBINE:
        for size in range(len(fitting)):
            subsets += itertools.combinations(fitting, size)
    else:
        # With so many columns, at most one of those with fractions is taken to be no class.
        fractional = [column for column in fitting if column.has_fractions]
        subsets.append(fractional)
        subsets += ([c for c in fractional if c is not left_out] for left_out in fitting)

    def error(subset: Sequence[Column]) -> float:
        # Each row's error is capped, so that one damaged row does not decide.
        return float(np.minimum(abs(gap - sum(values[c] for c in subset)), 0.1).mean())

    # A column of zeros may be a class that is predicted further down, or a counter such as a fold.
    rare_classes = set(zeros) & same_affix
    undecided = [column for column in zeros if column not in same_affix]
    if undecided and not table.head_is_complete:
        for block in table.read(undecided):
            rare_classes.update(c for c, x in block.numbers.items() if ((x > 0) & (x < 1)).any())
    return [*min(subsets, key=error), *rare_classes]


def _are_features(affix: Affix, layout: Layout, numeric: list[Column]) -> bool:
    """Whether columns such as `x0, x1` match the labels by chance, beside one such as `prob`."""
    if not any(c not in layout.columns and c.has_fractions and is_score(c.name) for c in numeric):
        return False
    if not any(column.has_fractions for column in layout.columns):
        return True  # They are one-hot labels or predicted classes.
    return not affix.is_empty and not is_score(affix.text) and not sum_to_one(layout.columns)


def _choose_affix(table: Table, layouts: dict[Affix, Layout], are_logits: bool) -> Affix:
    """Choose between sets of columns such as `logit_*` and `prob_*`, but ask between models."""
    fitting = [a for a, layout in layouts.items() if sum_to_one(layout.columns) != are_logits]
    fitting = [a for a in fitting if layouts[a].columns[0].has_fractions] or fitting
    sets = {tuple(layouts[affix].columns): affix for affix in fitting or layouts}
    if len(sets) > 1:
        raise which_column_set(table, sets)
    return next(iter(sets.values()))


def _check_for_unmatched_logits(
    table: Table, columns: list[Column], affix: Affix, layout: Layout
) -> None:
    """Ask if one of the other `columns` could be the logit of a class that no label has.

    Probabilities show by their sum whether a class is missing, and logits do not.
    """
    unmatched = [c for c in columns if c not in layout.columns]
    unmatched = [c for c in unmatched if c.has_fractions or not is_prediction(c.name)]
    if is_score(affix.text):  # Beside `logit_cat`, a column `age` is no class.
        unmatched = [column for column in unmatched if affix.strip(column.name)]
    if not unmatched:
        return
    lists = [column for column in unmatched if column.is_list]
    alternative = lists[:1] or [c for c in columns if c in layout.columns or c in unmatched]
    raise QuestionError(
        f"{table.name}: no label matches {quoted_list(names_of(unmatched))}, and logits have no "
        "sum that tells a class from another column",
        choice("if these are the classes", prob=names_of(alternative)),
        choice("if these are", prob=names_of(layout.columns)),
    )


def _check_for_two_models(table: Table, affix: Affix, layout: Layout) -> None:
    """Ask if two numbered columns, such as `model_0, model_1`, may be two models' log-odds."""
    names = names_of(layout.columns)
    if len(names) != 2 or None in map(as_number, layout.classes):
        return
    # Two classes' logits tend to move apart, and two models' log-odds together.
    head = np.nan_to_num(first_rows(layout.columns), posinf=0, neginf=0)
    are_correlated = (head - head.mean(axis=0)).prod(axis=1).sum() > 0
    if "model" in words(affix.text) or (are_correlated and distinctive_words(affix.text)):
        raise QuestionError(
            f"{table.name}: {quoted_list(names)} may be two classes' logits, or two models'",
            choice("for two classes", prob=names),
            choice("for two models", prob=names[:1], against=names[1], positive=...),
        )
