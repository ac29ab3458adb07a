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
    Comparison,
    GroupDifference,
    Interval,
    Part,
    Row,
    Score,
)

_MOST_LINES = 30
_KINDS = {
    "probability": "probabilities",
    "percent": "percentages",
    "logit": "logits",
    "log-probability": "log-probabilities",
}


def print_report(result: Score, unit: Unit, labels_file: str | None, by: str | None) -> None:
    """Print the result first, and then how it was made."""
    print_facts(_headline(result, unit))
    if result.against is not None:
        _print_comparison(result.against, unit)
        if result.against.groups is not None:
            _print_differences(result.against.groups, str(by), unit)
    _print_parts("Loss by class", "class", result.classes, unit)
    if result.groups is not None:
        _print_parts(f"Loss by {by}", str(by), result.groups, unit)
    if result.worst:
        _print_rows(result.worst, unit)
    print_heading("How the file was read")
    print_facts(_reading(result, labels_file))


def costliest(parts: list[Part], most: int) -> list[Part]:
    """All of a few parts, or those of many that add most to the total loss."""
    if len(parts) <= most:
        return parts
    return sorted(parts, key=lambda part: -part.rows * (part.cross_entropy or 0))[:most]


def _headline(result: Score, unit: Unit) -> Iterator[tuple[str, str]]:
    yield "cross-entropy", _with_interval(result.cross_entropy, result.interval, unit)
    if (zeros := result.zero_probability) is not None:
        rows = _some([str(row) for row in zeros.rows], zeros.count)
        yield "probability 0", f"for the true class, in row{'s' * (zeros.count > 1)} {rows}"
        clipped = f"{number(zeros.clipped_cross_entropy)} {unit}"
        yield "clipped", f"{clipped}, as scikit-learn reports it, with 0 as {zeros.clipped_at:.1e}"
    yield "baseline", f"{number(result.baseline)} {unit}, from the class frequencies alone"
    yield "accuracy", number(result.accuracy)
    yield "Brier score", number(result.brier)
    yield "calibration error", number(result.calibration_error)
    yield "rows", f"{result.rows:,}"
    if (best := result.temperature) is not None:
        loss, basis = f"{number(best.cross_entropy)} {unit}", "in-sample"
        if best.fitted_rows < result.rows:
            loss, basis = f"about {loss}", f"in-sample, on {best.fitted_rows:,} random rows"
        yield "best temperature", f"{best.value:.4f}, which gives {loss} ({basis})"
    elif zeros is None:
        yield "best temperature", "none: the loss has no lowest point between 0 and infinity"


def _print_comparison(other: Comparison, unit: Unit) -> None:
    if other.interval is None:
        verdict = "none without an interval"
    elif other.interval[0] <= 0 <= other.interval[1]:
        verdict = "no clear difference: the interval includes 0"
    else:
        verdict = f"{other.file} is {'worse' if other.difference < 0 else 'better'}"
    difference = _with_interval(other.difference, other.interval, unit)
    if math.isnan(other.difference):
        difference = "undefined: both losses are infinite"
    print_heading(f"Against {other.file}")
    print_facts(
        [
            ("its cross-entropy", f"{number(other.cross_entropy)} {unit}"),
            ("its accuracy", number(other.accuracy)),
            ("its Brier score", number(other.brier)),
            ("first minus second", difference),
            ("rows", f"the first wins {other.rows_better:,} and loses {other.rows_worse:,}"),
            ("verdict", verdict),
            ("its columns", f"{_some(other.columns)}; rows {_pairing(other.joined_on)}"),
        ]
    )


def _print_differences(groups: list[GroupDifference], by: str, unit: Unit) -> None:
    largest = set(sorted(groups, key=lambda g: -g.rows * abs(g.difference))[:_MOST_LINES])
    print_heading(f"First minus second, by {by}")
    rows = [
        [shorten(g.name) or "(empty)", f"{g.rows:,}", number(g.difference), _span(g.interval)]
        for g in groups
        if g in largest
    ]
    print_table([by, "rows", unit, "95% interval"], rows)
    if len(rows) < len(groups):
        print_line(f"These {len(rows)} of {len(groups):,} differ most in all; --json has all.")


def _print_parts(title: str, kind: str, parts: list[Part], unit: Unit) -> None:
    shown = costliest(parts, _MOST_LINES)
    print_heading(title)
    rows = [
        [
            shorten(part.name) or "(empty)",
            f"{round(part.rows, 2):,}",
            "-" if part.cross_entropy is None else number(part.cross_entropy),
            _span(part.interval),
            "-" if part.accuracy is None else number(part.accuracy),
        ]
        for part in shown
    ]
    print_table([kind, "rows", unit, "95% interval", "accuracy"], rows)
    if len(shown) < len(parts):
        print_line(f"These {len(shown)} of {len(parts):,} add most to the loss; --json has all.")


def _print_rows(rows: list[Row], unit: Unit) -> None:
    columns = {
        "row": [str(row.row) for row in rows],
        "id": [shorten(row.id or "") for row in rows],
        "label": [shorten(row.label) for row in rows],
        "predicted": [shorten(row.predicted) for row in rows],
        "p(label)": [number(row.probability) for row in rows],
        unit.value: [number(row.loss) for row in rows],
    }
    if rows[0].id is None:
        del columns["id"]
    print_heading("Worst rows")
    print_table(list(columns), zip(*columns.values(), strict=True), ">" + "<" * (len(columns) - 3))


def _reading(result: Score, labels_file: str | None) -> Iterator[tuple[str, str]]:
    labels = result.label
    if labels_file is not None:
        labels += f" in {labels_file}, {_pairing(result.joined_on)}"
    yield "labels", labels
    pairs = [
        f"{column} -> {classes if isinstance(classes, str) else _some(classes) + ', in order'}"
        for column, classes in result.mapping.items()
    ]
    if result.predicted is not None:
        pairs = [f"{column} -> the class in {result.predicted}" for column in result.mapping]
    yield _KINDS[result.kind], _some(pairs, most=_MOST_LINES)
    if result.weight is not None:
        yield "weights", result.weight
    if result.left_out:
        yield "left out", _some(result.left_out, most=_MOST_LINES)
    if result.renormalized_rows:
        yield "renormalised", f"{result.renormalized_rows:,} of the rows, for sums off by rounding"
    if result.ignored_rows:
        cause = "their labels" if result.weight is None else "their labels or a weight of 0"
        yield "ignored", f"{result.ignored_rows:,} of the rows, for {cause}"


def _pairing(on: str | None) -> str:
    return "paired by position" if on is None else f"joined on {on}"


def _span(interval: Interval) -> str:
    return "-" if interval is None else " to ".join(map(number, interval))


def _with_interval(value: float, interval: Interval, unit: Unit) -> str:
    return f"{number(value)} {unit}" + (f" (95% interval {_span(interval)})" if interval else "")


def _some(items: list[str], count: int | None = None, most: int = 10) -> str:
    rest = (count or len(items)) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")
