"""The picture that `crossent score --plot` draws."""

import itertools
import math
import warnings
from pathlib import Path

from crossent.cli.options import Unit
from crossent.cli.render import print_note, printable, shorten
from crossent.cli.score_report import costliest
from crossent.evaluate.predictions.report import Calibration, Score, ScoreComparison
from crossent.extras import needs_extra

with needs_extra("plot"):
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE, _GREY, _RED = "#2b6cb0", "#718096", "#c53030"
_OTHER_MODEL_COLOURS = "#38a169", "#805ad5", "#d69e2e", "#d53f8c", "#319795"
_MOST_BARS = 20
_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_path(path: Path) -> None:
    """Refuse, before any work is done, a path that the picture cannot or should not go to."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def draw(result: Score, unit: Unit, title: str, path: Path) -> None:
    """Save calibration and loss by class, side by side."""
    if not result.classes:
        raise ValueError("without labels there is nothing to draw")
    # With these two off, a class named `$x$` is drawn as it is spelled.
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    ):
        figure = Figure(figsize=(10, 4.6), dpi=130, layout="constrained")
        heading = (
            f"{_name(title, 50)}: cross-entropy {result.cross_entropy:.4g} {unit} "
            f"on {result.rows:,} rows"
        )
        others = list(zip(result.comparisons, itertools.cycle(_OTHER_MODEL_COLOURS)))
        for other, _ in others:
            heading += f"\nagainst {_name(other.file, 50)}: {other.cross_entropy:.4g} {unit}"
        figure.suptitle(heading, fontweight="bold")
        if result.calibration is None:
            _draw_classes(figure.subplots(), result, others, unit)
        else:
            panels = figure.subplot_mosaic("ac;bc", height_ratios=[5, 1])
            _draw_calibration(panels["a"], panels["b"], result.calibration, others)
            _draw_classes(panels["c"], result, others, unit)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figure.savefig(path)
    if any("missing from" in str(warning.message) for warning in caught):
        print_note("the plot's font lacks some characters; set font.family in matplotlibrc")


def _draw_calibration(
    curve: Axes, counts: Axes, calibration: Calibration, others: list[tuple[ScoreComparison, str]]
) -> None:
    """Draw observed against predicted frequency on `curve`, and each bin's rows on `counts`."""
    predicted = [item.predicted for item in calibration.bins]
    curve.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=1, label="perfectly calibrated")
    observed = [item.observed for item in calibration.bins]
    curve.plot(predicted, observed, "o-", color=_BLUE, clip_on=False, label="observed")
    for other, colour in others:
        if (theirs := other.calibration) is not None:
            points = zip(*((b.predicted, b.observed) for b in theirs.bins), strict=True)
            label = f"against {_name(other.file)} (error {theirs.expected_error:.3f})"
            curve.plot(*points, "s-", color=colour, clip_on=False, label=label)
    curve.set(xlim=(0, 1), ylim=(0, 1), xticklabels=[])
    curve.set_title(f"Calibration (expected error {calibration.expected_error:.3f})")
    curve.legend(frameon=False)

    edges = [min(int(value * 10 + 1e-9), 9) / 10 + 0.005 for value in predicted]
    counts.bar(edges, [item.rows for item in calibration.bins], 0.09, align="edge", color=_GREY)
    counts.set(xlim=(0, 1), ylabel="rows")
    if calibration.of is None:
        curve.set_ylabel("share of rows where it is right")
        counts.set_xlabel("predicted probability of the top class")
    else:
        curve.set_ylabel("share of rows with that label")
        counts.set_xlabel(f"predicted probability of {_name(calibration.of)}")


def _draw_classes(
    axes: Axes, result: Score, others: list[tuple[ScoreComparison, str]], unit: Unit
) -> None:
    """Draw a bar for each class's loss, with a mark for each of the `others`' on it."""
    occurring = [part for part in result.classes if part.rows]
    parts = costliest(occurring, _MOST_BARS)
    losses = [part.cross_entropy or 0.0 for part in parts]
    ends = [part.interval[1] for part in parts if part.interval]
    places = {part.name: place for place, part in enumerate(parts)}
    marks = [
        [(p.cross_entropy or 0.0, places[p.name]) for p in other.classes if p.name in places]
        for other, _ in others
    ]
    ends += [loss for own in marks for loss, _ in own]
    baseline = result.baseline or 0.0
    limit = 1.1 * max(filter(math.isfinite, [*losses, *ends, baseline])) or 1.0

    for place, (part, loss) in enumerate(zip(parts, losses, strict=True)):
        axes.barh(place, min(loss, limit), 0.65, color=_BLUE if loss < math.inf else _RED)
        if loss == math.inf:
            axes.text(0.02 * limit, place, "infinite", color="white", va="center")
        if part.interval:
            axes.plot(part.interval, [place, place], color="black", linewidth=1.2)
    for index, ((_, colour), own) in enumerate(zip(others, marks, strict=True)):
        points = zip(*((min(loss, limit), place) for loss, place in own), strict=True)
        label = None if index else "against"
        axes.plot(*points, "s", color=colour, markeredgecolor="white", clip_on=False, label=label)
    if result.cross_entropy < math.inf:
        axes.axvline(result.cross_entropy, color="#dd6b20", label="all rows")
    axes.axvline(baseline, color=_GREY, linestyle="--", label="baseline")

    names = [f"{_name(part.name)} ({round(part.rows, 1):,})" for part in parts]
    axes.set_yticks(range(len(parts)), names)
    axes.set(xlim=(0, limit), ylim=(len(parts) - 0.5, -0.5 - 0.09 * len(parts)))
    axes.set(xlabel=f"cross-entropy in {unit}, with 95% interval", ylabel="class (rows)")
    cut = f" (the {len(parts)} costliest of {len(occurring):,})" if parts is not occurring else ""
    axes.set_title(f"Loss by class{cut}")
    axes.legend(loc="upper right", ncols=3, framealpha=1, edgecolor="none", borderaxespad=0)


def _name(text: str, length: int = 24) -> str:
    return shorten(printable(text), length)
