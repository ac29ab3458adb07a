"""The picture that `crossent lm --plot` draws: each candidate's KL divergence against its size."""

import math
from pathlib import Path

from crossent.cli.lm_comparison import candidate_name, in_unit
from crossent.cli.options import Unit
from crossent.cli.render import print_note, printable, shorten
from crossent.cli.score_plot import check_path
from crossent.evaluate.language_model.report import TextScore
from crossent.extras import needs_extra

with needs_extra("plot"):
    import matplotlib
    from matplotlib.figure import Figure

_MIB = 2**20


def check(path: Path, *, has_candidates: bool) -> None:
    """Refuse, before any work is done, a plot that could not be drawn."""
    if not has_candidates:
        raise ValueError("--plot draws the models of --against, and none is given")
    check_path(path)


def draw(result: TextScore, unit: Unit, path: Path) -> None:
    """Save the picture at `path`."""
    # With these two off, a model named `$x$` is drawn as it is spelled.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(8, 4.8), dpi=130, layout="constrained")
        axes = figure.subplots()
        drawn = []
        for each in result.comparisons:
            name = shorten(printable(candidate_name(result, each)), 40)
            if each.size_on_disk is None or not math.isfinite(each.kl_divergence):
                print_note(f"{name} is not in the plot, as it has no size or no finite divergence")
                continue
            drawn.append(divergence := in_unit(each.kl_divergence, unit))
            error = in_unit(each.kl_standard_error or 0.0, unit)
            label = f"{name} ({each.dtype})"
            axes.errorbar(each.size_on_disk / _MIB, divergence, error, fmt="o", label=label)
        if result.size_on_disk is not None:
            label = "the first model's size"
            axes.axvline(result.size_on_disk / _MIB, color="grey", linestyle="--", label=label)
        # Divergences differ by powers of ten, but that of a faithful copy may be 0.
        if drawn and min(drawn) > 0 and max(drawn) > 10 * min(drawn):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        else:
            axes.set_ylim(bottom=0)
        axes.set_xlim(left=0)
        axes.set(xlabel="size on disk, MiB", ylabel=f"mean KL divergence, {unit} a token")
        axes.set_title(f"Distance from {shorten(printable(result.model))}", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.legend(frameon=False, loc="outside lower center", ncols=2)
        figure.savefig(path)
