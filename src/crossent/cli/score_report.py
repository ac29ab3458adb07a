"""The report that `crossent score` prints."""

import math
from collections.abc import Iterator

from crossent.cli.options import Unit
from crossent.cli.render import (
    number,
    print_facts,
    print_heading,
    print_line,
    print_table,
    shorten,
)
from crossent.evaluate.predictions.report import (
    GroupDifference,
    Interval,
    Score,
    ScoreComparison,
    SubsetScore,
    WorstRow,
)

_MOST_LINES = 30
_KINDS = {
    "probability": "probabilities",
    "percent": "percentages",
    "logit": "logits",
    "log-probability": "log-probabilities",
    "true-class": "probabilities",
}


def print_report(result: Score, unit: Unit, labels_file: str | None, by: str | None) -> None:
    """Print the result first, and then how it was made."""
    print_facts(_headline(result, unit))
    if len(result.comparisons) > 1:
        _print_ranking(result, unit)
    elif result.against is not None:
        _print_comparison(result.against, unit)
    for other in result.comparisons:
        if other.groups is not None:
            second = other.file if len(result.comparisons) > 1 else "second"
            _print_differences(other.groups, f"First minus {second}, by {by}", str(by), unit)
    if result.classes:
        kind = "label" if result.multi_label else "class"
        _print_parts(f"Loss by {kind}", kind, result.classes, unit)
    if result.groups is not None:
        _print_parts(f"Loss by {by}", str(by), result.groups, unit)
    if result.worst:
        _print_rows(result.worst, unit)
    print_heading("How the file was read")
    print_facts(_reading(result, labels_file))


def costliest(parts: list[SubsetScore], most: int) -> list[SubsetScore]:
    """Return all the parts if there are at most `most`, or else those that add most to the loss."""
    if len(parts) <= most:
        return parts
    return sorted(parts, key=lambda part: -part.rows * (part.cross_entropy or 0))[:most]


def _headline(result: Score, unit: Unit) -> Iterator[tuple[str, str]]:
    """Yield the report's first lines, as names and values."""
    yield "cross-entropy", _with_interval(result.cross_entropy, result.interval, unit)
    if (zeros := result.zero_probability) is not None:
        rows = _first_few([str(row) for row in zeros.rows], zeros.count)
        yield "probability 0", f"for the true class, in row{'s' * (zeros.count > 1)} {rows}"
        clipped = f"{number(zeros.clipped_cross_entropy)} {unit}"
        yield "clipped", f"{clipped}, as scikit-learn reports it, with 0 as {zeros.clipped_at:.1e}"
    if result.baseline is not None:
        yield "baseline", f"{number(result.baseline)} {unit}, from the class frequencies alone"
    yield from _known(
        ("accuracy", result.accuracy),
        ("Brier score", result.brier),
        ("calibration error", result.calibration_error),
    )
    yield "rows", f"{result.rows:,}"
    if (best := result.temperature) is not None:
        loss, basis = f"{number(best.cross_entropy)} {unit}", "in-sample"
        if best.fitted_rows < result.rows:
            loss, basis = f"about {loss}", f"in-sample, on {best.fitted_rows:,} random rows"
        yield "best temperature", f"{best.value:.4f}, which gives {loss} ({basis})"
    elif zeros is None and result.kind != "true-class":
        yield "best temperature", "none: the loss has no lowest point between 0 and infinity"


def _known(*figures: tuple[str, float | None]) -> list[tuple[str, str]]:
    return [(name, number(value)) for name, value in figures if value is not None]


def _verdict(other: ScoreComparison) -> str | None:
    """Return whether another model is "better" or "worse", or `None` if the interval is unclear."""
    if other.interval is None or other.interval[0] <= 0 <= other.interval[1]:
        return None
    return "worse" if other.difference < 0 else "better"


def _print_ranking(result: Score, unit: Unit) -> None:
    """Print every model from best to worst, each with its paired difference from the first."""
    rows = [(result.cross_entropy, "(the first)", result.accuracy, ["-", "-", "-"])]
    for other in result.comparisons:
        against_first = [number(other.difference), _interval_text(other.interval)]
        against_first.append(_verdict(other) or "unclear")
        rows.append((other.cross_entropy, other.file, other.accuracy, against_first))
    print_heading("Models, from best to worst")
    print_table(
        ["model", unit, "accuracy", "first minus it", "95% interval", "it is"],
        [
            [name, number(loss), _cell(accuracy), *against_first]
            for loss, name, accuracy, against_first in sorted(rows, key=lambda row: row[0])
        ],
    )


def _print_comparison(other: ScoreComparison, unit: Unit) -> None:
    verdict = f"{other.file} is {_verdict(other)}"
    if other.interval is None:
        verdict = "none without an interval"
    elif _verdict(other) is None:
        verdict = "no clear difference: the interval includes 0"
    difference = _with_interval(other.difference, other.interval, unit)
    if math.isnan(other.difference):
        difference = "undefined: both losses are infinite"
    print_heading(f"Against {other.file}")
    print_facts(
        [
            ("its cross-entropy", f"{number(other.cross_entropy)} {unit}"),
            *_known(("its accuracy", other.accuracy), ("its Brier score", other.brier)),
            ("first minus second", difference),
            ("rows", f"the first wins {other.rows_better:,} and loses {other.rows_worse:,}"),
            ("verdict", verdict),
            ("its columns", f"{_first_few(other.columns)}; rows {_pairing(other.joined_on)}"),
        ]
    )


def _print_differences(groups: list[GroupDifference], title: str, by: str, unit: Unit) -> None:
    largest = set(sorted(groups, key=lambda g: -g.rows * abs(g.difference))[:_MOST_LINES])
    print_heading(title)
    rows = [
        [
            shorten(g.name) or "(empty)",
            f"{g.rows:,}",
            number(g.difference),
            _interval_text(g.interval),
        ]
        for g in groups
        if g in largest
    ]
    print_table([by, "rows", unit, "95% interval"], rows)
    if len(rows) < len(groups):
        print_line(f"These {len(rows)} of {len(groups):,} differ most in all; --json has all.")


def _print_parts(title: str, kind: str, parts: list[SubsetScore], unit: Unit) -> None:
    """Print a table of classes or groups, whose first column is headed `kind`."""
    shown = costliest(parts, _MOST_LINES)
    print_heading(title)
    rows = [
        [
            shorten(part.name) or "(empty)",
            f"{round(part.rows, 2):,}",
            _cell(part.cross_entropy),
            _interval_text(part.interval),
            _cell(part.accuracy),
        ]
        for part in shown
    ]
    print_table([kind, "rows", unit, "95% interval", "accuracy"], rows)
    if len(shown) < len(parts):
        print_line(f"These {len(shown)} of {len(parts):,} add most to the loss; --json has all.")


def _print_rows(rows: list[WorstRow], unit: Unit) -> None:
    names = {
        "id": [row.id for row in rows],
        "label": [row.label for row in rows],
        "predicted": [row.predicted for row in rows],
    }
    columns = {
        "row": [str(row.row) for row in rows],
        **{k: [shorten(x or "") for x in cells] for k, cells in names.items() if None not in cells},
        "p(label)": [number(row.probability) for row in rows],
        unit.value: [number(row.loss) for row in rows],
    }
    print_heading("Worst rows")
    # The names between the row's number and the two figures are aligned left.
    align = ">" + "<" * (len(columns) - 3)
    print_table(list(columns), zip(*columns.values(), strict=True), align)


def _reading(result: Score, labels_file: str | None) -> Iterator[tuple[str, str]]:
    """Yield the lines of "How the file was read"."""
    labels = result.label
    if labels_file is not None:
        labels += f" in {labels_file}, {_pairing(result.joined_on)}"
    if labels:
        yield "labels", labels
    if result.class_column is not None:
        yield "classes", f"{result.class_column}, with each id's rows read as one"
    pairs = [
        f"{column} -> {classes if isinstance(classes, str) else _first_few(classes) + ', in order'}"
        for column, classes in result.mapping.items()
    ]
    if result.predicted is not None:
        pairs = [f"{column} -> the class in {result.predicted}" for column in result.mapping]
    elif result.correct is not None:
        pairs = [f"{c} -> the label if {result.correct}, or else the other" for c in result.mapping]
    elif result.kind == "true-class":
        pairs = [f"{column} -> each row's own label" for column in result.mapping]
    is_own_log_probability = result.logits and result.kind == "true-class"
    kind = "log-probability" if is_own_log_probability else result.kind
    yield _KINDS[kind], _first_few(pairs, most=_MOST_LINES)
    if result.weight is not None:
        yield "weights", result.weight
    if result.left_out:
        yield "left out", _first_few(result.left_out, most=_MOST_LINES)
    if result.renormalized_rows:
        yield "renormalised", f"{result.renormalized_rows:,} of the rows, for sums off by rounding"
    if result.ignored_rows:
        cause = "their labels" if result.weight is None else "their labels or a weight of 0"
        yield "ignored", f"{result.ignored_rows:,} of the rows, for {cause}"


def _pairing(on: str | None) -> str:
    return "paired by position" if on is None else f"joined on {on}"


def _cell(value: float | None) -> str:
    return "-" if value is None else number(value)


def _interval_text(interval: Interval) -> str:
    return "-" if interval is None else " to ".join(map(number, interval))


def _with_interval(value: float, interval: Interval, unit: Unit) -> str:
    return f"{number(value)} {unit}" + (
        f" (95% interval {_interval_text(interval)})" if interval else ""
    )


def _first_few(items: list[str], count: int | None = None, most: int = 10) -> str:
    """Join the first `most` items, and say how many more there are, out of `count` if given."""
    rest = (count or len(items)) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")
