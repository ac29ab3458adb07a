"""Matches columns to classes, and says what to pass where that would be a guess."""

import itertools
import shlex
from collections.abc import Collection, Sequence

import numpy as np

from crossent.evaluate.predictions.binary import binary_layout, could_be_binary, find_binary_column
from crossent.evaluate.predictions.layout import LARGEST_ROUNDING, Layout, first_rows, sum_to_one
from crossent.evaluate.predictions.names import (
    Affix,
    as_number,
    fold,
    is_id,
    is_score,
    listing,
    match_names,
)
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.sources.base import Column, Source

_MOST_COLUMNS_TO_COMBINE = 10


def choose_layout(
    source: Source, reserved: Collection[Column], labels: set[str], request: Request
) -> Layout:
    """Find the predictions for `labels`, outside the `reserved` columns."""
    if request.prob:
        return _given_layout(source, reserved, labels, request)
    numeric = [c for c in source.columns if c.numbers is not None and c not in reserved]
    scalars = [column for column in numeric if not column.is_list]
    lists = [column for column in numeric if column.is_list]
    plain = [column for column in scalars if not is_id(column.name) or column.has_fractions]

    wanted = set(map(fold, request.classes or labels))
    matches = match_names([c.name for c in scalars if source.has_header], wanted)
    most = max(map(len, matches.values()), default=0)
    # Sets of columns in which the most labels are found: one, unless there are several models.
    best = {
        affix: _named_layout(source, scalars, affix, wanted, request.logits)
        for affix, found in matches.items()
        if len(found) == most
    }
    best = {
        affix: layout
        for affix, layout in best.items()
        if len(layout.columns) > 1 and not _are_features(affix, layout, numeric, request)
    }
    if best and most == len(wanted):
        affix = _only_set(source, best, request)
        if request.logits and not request.classes:
            _refuse_unmatched_logits(source, plain + lists, affix, best[affix])
        return best[affix]
    if lists:
        return _list_layout(source, _only_list(source, lists, request), labels, request)
    if request.classes and len(request.classes) == len(plain):
        return Layout(plain, list(request.classes))
    for layout in best.values():
        if most > 1 if request.logits else sum_to_one(layout.columns):
            return layout  # the labels that are left over are reported with their rows

    if len(plain) > 1 and not source.has_header:
        return Layout(plain, _positions(source, len(plain), labels, request))
    if could_be_binary(labels) or len(plain) == 1:
        column = find_binary_column(source, plain, request)
        return binary_layout(source, column, labels, request)
    raise _no_match(source, plain, labels)


def _given_layout(
    source: Source, reserved: Collection[Column], labels: set[str], request: Request
) -> Layout:
    names = [
        part for name in request.prob for part in ([name] if source.find(name) else name.split(","))
    ]
    columns = [source.column(name) for name in names]
    for column in columns:
        if columns.count(column) > 1 or column in reserved:
            raise ValueError(f"the column {column.name!r} is given twice")
        if column.numbers is None:
            first = next((text for text in column.texts if as_number(text) is None), "")
            raise ValueError(f"{source.name}: {column.name!r} holds {first!r}, not numbers")
        if column.is_list and len(columns) > 1:
            raise ValueError(f"{column.name!r} is a list of all classes, so give it alone")
    if columns[0].is_list:
        return _list_layout(source, columns[0], labels, request)
    if len(columns) == 1:
        return binary_layout(source, columns[0], labels, request)

    names = [column.name for column in columns]
    matches = match_names(names if source.has_header else [], labels)
    if request.classes or not matches:
        return Layout(columns, _positions(source, len(columns), labels, request))
    affix = max(matches, key=lambda a: (len(matches[a]), -len(a.prefix + a.suffix)))
    return Layout(columns, [affix.strip(name) or name for name in names])


def _named_layout(
    source: Source, columns: list[Column], affix: Affix, wanted: set[str], logits: bool
) -> Layout:
    """The columns that `affix` makes from the labels, and those that complete their sum."""
    classes = {column: affix.strip(column.name) for column in columns}
    chosen = {column for column, name in classes.items() if name and fold(name) in wanted}
    if chosen and not logits:
        others = [column for column in columns if column not in chosen]
        siblings = {column for column in others if classes[column] and any(affix)}
        chosen.update(_completing_columns(source, list(chosen), others, siblings))
    ordered = [column for column in columns if column in chosen]
    return Layout(ordered, [classes[column] or column.name for column in ordered])


def _completing_columns(
    source: Source, matched: list[Column], others: list[Column], siblings: set[Column]
) -> list[Column]:
    """The classes that never occur among the labels: the columns that bring the sum to 1."""
    with np.errstate(invalid="ignore"):  # inf - inf, if these turn out to be logits
        gap = np.nan_to_num(1 - first_rows(matched).sum(axis=1), posinf=0, neginf=0)
    values = {c: np.nan_to_num(first_rows([c])[:, 0], posinf=2, neginf=-1) for c in others}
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
    if unknown and not source.head_is_all:
        for block in source.read(unknown):
            classes.update(c for c, x in block.numbers.items() if ((x > 0) & (x < 1)).any())
    return [*min(options, key=error), *classes]


def _are_features(affix: Affix, layout: Layout, numeric: list[Column], request: Request) -> bool:
    """Whether columns such as `x0, x1` match the labels by chance, beside one such as `prob`."""
    if not any(affix) or is_score(" ".join(affix)):
        return False
    rivals = [
        c for c in numeric if c not in layout.columns and c.has_fractions and is_score(c.name)
    ]
    return bool(rivals) and not request.logits and not sum_to_one(layout.columns)


def _only_set(source: Source, layouts: dict[Affix, Layout], request: Request) -> Affix:
    """Choose between sets of columns such as `logit_*` and `prob_*`, but not between models."""
    fitting = [a for a, layout in layouts.items() if sum_to_one(layout.columns) != request.logits]
    sets = {tuple(layouts[affix].columns): affix for affix in fitting or layouts}
    if len(sets) > 1:
        choices = " or ".join(_prob_option(columns) for columns in list(sets)[:3])
        raise ValueError(f"{source.name} has several sets of predictions; pass {choices}")
    return next(iter(sets.values()))


def _refuse_unmatched_logits(
    source: Source, columns: list[Column], affix: Affix, layout: Layout
) -> None:
    unmatched = [column for column in columns if column not in layout.columns]
    if is_score(" ".join(affix)):  # beside `logit_cat`, a column `age` is no class
        unmatched = [column for column in unmatched if affix.strip(column.name)]
    if unmatched:
        everything = [c for c in columns if c in layout.columns or c in unmatched]
        everything = [column for column in unmatched if column.is_list][:1] or everything
        raise ValueError(
            f"{source.name}: no label matches {listing(c.name for c in unmatched)}, and logits "
            "have no sum that tells a class from another column. Name the classes' columns: "
            f"{_prob_option(everything)} or {_prob_option(layout.columns)}"
        )


def _only_list(source: Source, lists: list[Column], request: Request) -> Column:
    fitting = [c for c in lists if sum_to_one([c]) != request.logits and c.has_fractions] or lists
    named = [c for c in fitting if is_score(c.name)]
    if len(candidates := named or fitting) > 1:
        choices = " or ".join(_prob_option([column]) for column in candidates[:3])
        raise ValueError(f"{source.name} has several lists of numbers; pass {choices}")
    return candidates[0]


def _list_layout(source: Source, column: Column, labels: set[str], request: Request) -> Layout:
    if column.width == 1:
        return binary_layout(source, column, labels, request)
    return Layout([column], _positions(source, column.width, labels, request))


def _positions(source: Source, width: int, labels: set[str], request: Request) -> list[str]:
    """The classes of columns that do not name theirs: as given, or else 0, 1, 2, ..."""
    if request.classes and len(request.classes) != width:
        raise ValueError(
            f"--classes names {len(request.classes)} classes, but {source.name} predicts {width}"
        )
    if not request.classes and all(as_number(label) is None for label in labels):
        raise ValueError(
            f"{source.name} does not say which of its {width} predictions is which of the labels "
            f"{listing(sorted(labels))}; list the classes in the predictions' order with --classes"
        )
    return list(request.classes) or [str(index) for index in range(width)]


def _no_match(source: Source, columns: list[Column], labels: set[str]) -> ValueError:
    fractional = [column for column in columns if column.has_fractions]
    if len(fractional) == 1:
        return ValueError(
            f"{source.name} has one column of scores, {fractional[0].name!r}, for more than two "
            "classes. A top-1 confidence cannot be scored: cross-entropy needs the probability of "
            "the true class, also where the top class is wrong. Save every class's probability"
        )
    if not columns:
        return ValueError(f"{source.name} has no column of probabilities or logits")
    return ValueError(
        f"{source.name}: the columns {listing(c.name for c in columns)} do not match the labels "
        f"{listing(sorted(labels))}; name the columns with --prob, and their classes in the same "
        "order with --classes"
    )


def _prob_option(columns: Sequence[Column]) -> str:
    names = [shlex.quote(column.name) for column in columns]
    return " ".join(["--prob", *(names if len(names) <= 12 else [*names[:3], "...", names[-1]])])
