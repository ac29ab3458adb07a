"""The tables in which `crossent lm` compares models, for the terminal and the page alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

from crossent.cli.options import Unit
from crossent.cli.render import number
from crossent.evaluate.language_model.report import ModelMetrics, TextComparison, TextScore

_SHOWN_TOKENS, _SHOWN_CONTEXT = 5, 32


class ReportTable(NamedTuple):
    """A table of text, which can be printed or put on the page."""

    title: str
    header: list[str]
    rows: list[list[str]]
    align: str
    """`<` or `>` for each leading column, as `print_table` takes it."""


def in_unit(nats: float, unit: Unit) -> float:
    return nats / math.log(unit.base)


def comparison_tables(result: TextScore, unit: Unit) -> list[ReportTable]:
    """Return a table of every model's figures, and one of each candidate's worst tokens."""
    if not result.comparisons:
        return []
    worst = [_worst_tokens(result, each, unit) for each in result.comparisons if each.worst_tokens]
    return [_figures(result, unit), *worst]


def candidate_name(result: TextScore, candidate: TextComparison) -> str:
    """Return a candidate's name, with its type if only that tells it from the first model."""
    is_recast = candidate.model == result.model and candidate.dtype != result.dtype
    return candidate.model + (f" in {candidate.dtype}" if is_recast else "")


def _figures(result: TextScore, unit: Unit) -> ReportTable:
    """Return a table with a column for each model, as there are too many figures for a line."""
    models: list[ModelMetrics] = [result, *result.comparisons]

    def of_all(name: str, cell: Callable[[ModelMetrics], str]) -> list[str]:
        return [name, *map(cell, models)]

    def of_candidates(name: str, cell: Callable[[TextComparison], str]) -> list[str]:
        return [name, "", *map(cell, result.comparisons)]

    def amount(nats: float | None) -> str:
        return "" if nats is None else number(in_unit(nats, unit))

    rows = [
        of_all("runtime", lambda model: model.runtime),
        of_all("type", lambda model: model.dtype),
        of_all("size on disk", lambda model: _size(model.size_on_disk)),
        of_all("bits per byte", lambda model: number(model.bits_per_byte)),
        of_all("perplexity", lambda model: number(model.perplexity)),
        of_candidates("  ratio", lambda each: number(each.perplexity_ratio)),
        of_candidates(
            "  standard error", lambda each: _optional(each.perplexity_ratio_standard_error)
        ),
        of_candidates("KL divergence", lambda each: f"{amount(each.kl_divergence)} {unit}"),
        of_candidates("  standard error", lambda each: amount(each.kl_standard_error)),
        of_candidates("  median", lambda each: amount(each.kl_median)),
        of_candidates("  99th percentile", lambda each: amount(each.kl_99th_percentile)),
        of_candidates("  99.9th percentile", lambda each: amount(each.kl_99_9th_percentile)),
        of_candidates("  maximum", lambda each: amount(each.kl_maximum)),
        of_candidates("same top token", lambda each: f"{each.top_token_agreement:.2%}"),
        of_candidates("change in p(token)", lambda each: f"{each.probability_change:+.3%}"),
        of_candidates("  root mean square", lambda each: f"{each.probability_change_rms:.3%}"),
    ]
    if result.questions:
        rows += [
            of_all("accuracy", lambda model: f"{model.accuracy:.2%}"),
            of_all("  by length", lambda model: f"{model.normalized_accuracy:.2%}"),
            of_candidates("answers that flip", lambda each: f"{each.flips:,}"),
            of_candidates("  to wrong", lambda each: f"{each.flips_to_wrong:,}"),
            of_candidates("  to right", lambda each: f"{each.flips_to_right:,}"),
        ]
    title = "Comparison, with KL(first, candidate) for each token"
    return ReportTable(title, ["", *(model.model for model in models)], rows, "<")


def _worst_tokens(result: TextScore, candidate: TextComparison, unit: Unit) -> ReportTable:
    rows = [
        [
            f"{token.file or 'document'}:{token.line}",
            f'"{token.context[-_SHOWN_CONTEXT:]}"',
            f'"{token.token}"',
            f'"{token.first_likeliest}"',
            f'"{token.likeliest}"',
            number(in_unit(token.kl_divergence, unit)),
        ]
        for token in candidate.worst_tokens[:_SHOWN_TOKENS]
    ]
    header = ["where", "after", "token", "first expects", "candidate expects", f"KL, {unit}"]
    return ReportTable(
        f"Worst tokens of {candidate_name(result, candidate)}", header, rows, "<><<<"
    )


def _optional(value: float | None) -> str:
    return "" if value is None else number(value)


def _size(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:,.1f} MiB"
