"""Matches columns to classes by their names."""

import itertools
from collections.abc import Sequence

import numpy as np

from crossent.evaluate.predictions.decide.layout import (
    LARGEST_ROUNDING,
    Layout,
    names_of,
    sum_to_one,
)
from crossent.evaluate.predictions.decide.single_column import could_be_binary
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.names import (
    Affix,
    as_number,
    distinctive_words,
    is_id,
    is_prediction,
    is_score,
    match_names,
    normalized,
    quoted_list,
    words,
)
from crossent.evaluate.tables.table import Column, Table, first_rows

_MOST_COLUMNS_TO_COMBINE = 10


def choose_layout(table: Table, free: list[Column], labels: set[str], request: Request) -> Layout:
    """Find the predictions for `labels` among the `free` columns. A lone one gets no classes."""
    if request.prob:
        return _given_layout(table, table.columns_named(request.prob), free, labels, request)
    numeric = [column for column in free if column.numbers is not None]
    scalars = [column for column in numeric if not column.is_list]
    lists = [column for column in numeric if column.is_list]
    plain = [column for column in scalars if not is_id(column.name) or column.has_fractions]
    logits = request.is_logarithmic
    if request.kind == "true-class":
        return _lone_column(table, plain, labels, request)

    wanted = set(map(normalized, request.classes or labels))
    matches = match_names(names_of(scalars) if table.has_header else [], wanted)
    most = max(map(len, matches.values()), default=0)
    # Sets of columns in which the most labels are found: one, unless there are several models.
    best = {
        affix: layout
        for affix, found in matches.items()
        if len(found) == most
        and len((layout := _named_layout(table, scalars, affix, wanted, request)).columns) > 1
        and not _are_features(affix, layout, numeric, logits)
    }
    if best and most == len(wanted):
        affix = _only_set(table, best, logits)
        if logits and not request.classes:
            _question_logits(table, plain + lists, affix, best[affix])
        return best[affix]
    if lists:
        fitting = [c for c in lists if sum_to_one([c]) != logits and c.has_fractions] or lists
        if len(found := [c for c in fitting if is_score(c.name)] or fitting) > 1:
            choices = [choice(prob=[column.name]) for column in found[:4]]
            raise QuestionError(f"{table.name} has several lists of numbers", *choices)
        return _given_layout(table, found, free, labels, request)
    if request.classes and len(request.classes) == len(plain):
        return _given_layout(table, plain, free, labels, request)
    for layout in best.values():
        if most > 1 if logits else sum_to_one(layout.columns):
            return layout  # the labels that are left over are reported with their rows

    if len(plain) > 1 and not table.has_header:
        return _given_layout(table, plain, free, labels, request)
    return _lone_column(table, plain, labels, request)


def _lone_column(table: Table, columns: list[Column], labels: set[str], request: Request) -> Layout:
    """The only column that can hold scores."""
    found = [column for column in columns if column.has_fractions]
    if request.kind in (None, "probability", "true-class") and not request.logits:
        found = [c for c in found if (abs(first_rows([c]) - 0.5) <= 0.5).mean() > 0.5] or found
    # Whole numbers of only two values are flags, such as `acc`, unless they are named as scores.
    found = found or [c for c in columns if len(set(c.texts)) > 2 or is_score(c.name)]
    if len(found := found or columns * (not table.has_header or request.logits)) == 1:
        return Layout(found, [])
    if not found:
        raise QuestionError(
            f"{table.name} has no column of probabilities or logits beside its labels",
            choice("if the labels are in another file", labels=...),
        )
    names, classes = names_of(found), sorted(labels)
    by_hand = choice("for a column a class, and their classes in order", prob=..., classes=...)
    if request.kind != "true-class" and (sum_to_one(found) or not could_be_binary(labels)):
        orders = [classes, classes[::-1]] if len(classes) == len(names) == 2 else []
        ways = [choice(f"if {names[0]!r} is {c[0]!r}", prob=names, classes=c) for c in orders]
        problem = f"the columns {quoted_list(names)} do not match the labels {quoted_list(classes)}"
        raise QuestionError(f"{table.name}: {problem}", *(ways or [by_hand]))
    ways = [choice("if that is", prob=[name]) for name in names[:4]]
    problem = f"which of {quoted_list(names)} is the prediction is not clear"
    raise QuestionError(f"{table.name}: {problem}", *ways, by_hand)


def _given_layout(
    table: Table, columns: list[Column], free: list[Column], labels: set[str], request: Request
) -> Layout:
    """The classes of known columns: as listed, or by their names, or else 0, 1, 2, ..."""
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

    names = names_of(columns) if table.has_header and columns[1:] else columns[0].classes or []
    named, found = _classes_in(names, set(request.classes) or labels)
    if request.classes:
        if len(request.classes) != width:
            count = len(request.classes)
            raise ValueError(f"{count} classes are listed, but {table.name} predicts {width}")
        if found == width and [*map(normalized, named)] != [*map(normalized, request.classes)]:
            table.notes.append("the columns are matched to the classes by name, and not in order")
        return Layout(
            columns, named if found == width else request.classes, is_named=found == width
        )
    # A file's own list of classes need not be what its labels count in.
    positions = [str(index) for index in range(width)]
    are_positions = not columns[1:] and set(map(normalized, labels)) <= set(positions)
    if found and not (are_positions and found < len(labels)):
        return Layout(columns, named)
    if columns[0].keys or all(as_number(label) is None for label in labels):
        scores = quoted_list(names) or f"its {width} predictions"
        raise QuestionError(
            f"{table.name} does not say which of {scores} is which of the labels "
            f"{quoted_list(sorted(labels))}",
            choice("to list the labels in the predictions' order", classes=...),
        )
    return Layout(columns, positions, is_named=False)


def _classes_in(names: list[str], labels: set[str]) -> tuple[list[str], int]:
    """Names without what they share, and how many of them are among the labels."""
    if not (matches := match_names(names, labels)):
        return names, 0
    affix = max(matches, key=lambda a: (len(matches[a]), -len(a.prefix + a.suffix)))
    return [affix.strip(name) or name for name in names], len(matches[affix])


def _named_layout(
    table: Table, columns: list[Column], affix: Affix, wanted: set[str], request: Request
) -> Layout:
    """The columns that `affix` makes from the labels, and those that complete their sum."""
    classes = {column: affix.strip(column.name) for column in columns}
    chosen = {column for column, name in classes.items() if name and normalized(name) in wanted}
    if chosen and not request.is_logarithmic:
        others = [column for column in columns if column not in chosen]
        siblings = {column for column in others if classes[column] and any(affix)}
        whole = 100 if request.kind == "percent" else 1
        chosen.update(_completing_columns(table, list(chosen), others, siblings, whole))
    ordered = [column for column in columns if column in chosen]
    return Layout(ordered, [classes[column] or column.name for column in ordered])


def _completing_columns(
    table: Table, matched: list[Column], others: list[Column], siblings: set[Column], whole: int
) -> list[Column]:
    """The classes that never occur among the labels: the columns that bring the sum to `whole`."""
    with np.errstate(invalid="ignore"):  # inf - inf, if these turn out to be logits
        gap = np.nan_to_num(1 - first_rows(matched).sum(axis=1) / whole, posinf=0, neginf=0)
    values = {c: np.nan_to_num(first_rows([c])[:, 0] / whole, posinf=2, neginf=-1) for c in others}
    fitting = [
        column
        for column, cells in values.items()
        if np.mean((cells >= 0) & (cells <= gap + LARGEST_ROUNDING)) > 0.5
    ]
    zeros = [column for column in fitting if not values[column].any()]
    fitting = [column for column in fitting if column not in zeros]

    options: list[Sequence[Column]] = [[], [c for c in fitting if c in siblings], fitting]
    if len(fitting) <= _MOST_COLUMNS_TO_COMBINE:
        options += (s for n in range(len(fitting)) for s in itertools.combinations(fitting, n))
    else:
        options.append([column for column in fitting if column.has_fractions])
        options += ([c for c in options[3] if c is not odd] for odd in fitting)

    def error(option: Sequence[Column]) -> float:
        # Capped, so that one damaged row does not decide.
        return float(np.minimum(abs(gap - sum(values[c] for c in option)), 0.1).mean())

    # A column of zeros may be a class that is predicted further down, or a counter such as a fold.
    unknown = [column for column in zeros if column not in siblings]
    classes = set(zeros) & siblings
    for block in table.read(unknown) if unknown and not table.head_is_complete else ():
        classes.update(c for c, x in block.numbers.items() if ((x > 0) & (x < 1)).any())
    return [*min(options, key=error), *classes]


def _are_features(affix: Affix, layout: Layout, numeric: list[Column], logits: bool) -> bool:
    """Whether columns such as `x0, x1` match the labels by chance, beside one such as `prob`."""
    rivals = [
        c for c in numeric if c not in layout.columns and c.has_fractions and is_score(c.name)
    ]
    if rivals and not any(column.has_fractions for column in layout.columns) and not logits:
        return True  # one-hot labels or predicted classes
    is_plain = any(affix) and not is_score(" ".join(affix))
    return is_plain and bool(rivals) and not logits and not sum_to_one(layout.columns)


def _only_set(table: Table, layouts: dict[Affix, Layout], logits: bool) -> Affix:
    """Choose between sets of columns such as `logit_*` and `prob_*`, but not between models."""
    fitting = [a for a, layout in layouts.items() if sum_to_one(layout.columns) != logits]
    fitting = [a for a in fitting if layouts[a].columns[0].has_fractions] or fitting
    sets = {tuple(layouts[affix].columns): affix for affix in fitting or layouts}
    if len(sets) > 1:
        choices = [choice(prob=names_of(columns)) for columns in list(sets)[:4]]
        raise QuestionError(f"{table.name} has several sets of predictions", *choices)
    return next(iter(sets.values()))


def _question_logits(table: Table, columns: list[Column], affix: Affix, layout: Layout) -> None:
    """Logits have no sum that tells a class's column from any other."""
    text, names = " ".join(affix), names_of(layout.columns)
    unmatched = [c for c in columns if c not in layout.columns]
    unmatched = [c for c in unmatched if c.has_fractions or not is_prediction(c.name)]
    if is_score(text):  # beside `logit_cat`, a column `age` is no class
        unmatched = [column for column in unmatched if affix.strip(column.name)]
    if unmatched:
        everything = [c for c in columns if c in layout.columns or c in unmatched]
        everything = [column for column in unmatched if column.is_list][:1] or everything
        raise QuestionError(
            f"{table.name}: no label matches {quoted_list(names_of(unmatched))}, and logits have no "
            "sum that tells a class from another column",
            choice("if these are the classes", prob=names_of(everything)),
            choice("if these are", prob=names),
        )
    if len(names) == 2 and None not in map(as_number, layout.classes):
        # Two classes' logits tend to move apart, and two models' log-odds together.
        head = np.nan_to_num(first_rows(layout.columns), posinf=0, neginf=0)
        together = (head - head.mean(axis=0)).prod(axis=1).sum() > 0
        if "model" in words(text) or (together and distinctive_words(text)):
            raise QuestionError(
                f"{table.name}: {quoted_list(names)} may be two classes' logits, or two models'",
                choice("for two classes", prob=names),
                choice("for two models", prob=names[:1], against=names[1], positive=...),
            )
