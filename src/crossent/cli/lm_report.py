"""The report of `crossent lm`, for the terminal and as JSON."""

import math
from collections.abc import Iterator
from typing import Any

from crossent.cli.options import Unit
from crossent.cli.render import number, print_facts, print_heading, print_json, printable
from crossent.evaluate.language_model.report import Comparison, Figures, TextScore
from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion

_PROTOCOLS = {"rolling": "rolling (lm-evaluation-harness)", "hf": "hf (Hugging Face guide)"}
_DIVERGENCES = ("kl_divergence", "kl_median", "kl_99th_percentile", "kl_maximum")
# What Python has in nats a token, and the JSON in its unit.
_IN_UNIT = (
    *_DIVERGENCES,
    *("standard_error", "kl_standard_error", "difference", "difference_standard_error"),
)


def print_report(result: TextScore, by: str | None, unit: Unit) -> None:
    if by is not None:
        _print_listing(result, by, unit)
    print_facts(facts(result, unit))
    if result.against is not None:
        print_heading(comparison_title(result, result.against))
        print_facts(comparison_facts(result.against, unit))


def print_as_json(result: TextScore, by: str | None, unit: Unit) -> None:
    def as_dict(figures: Figures) -> dict[str, Any]:
        values = dict(vars(figures))
        values |= {n: in_unit(values[n], unit) for n in _IN_UNIT if values.get(n) is not None}
        values["cross_entropy"] = in_unit(figures.nats / result.scored_tokens, unit)
        values["by_document"] = [_document_figures(each) for each in values.pop("by_document")]
        return values

    report = as_dict(result)
    del report["against"]
    if result.against is not None:
        report["against"] = as_dict(result.against)
    if by is not None:
        report |= {"by": by, "spans": list(_listing(result, by, unit))}
    print_json(report, unit=unit)


def in_unit(nats: float, unit: Unit) -> float:
    return nats / math.log(unit.base)


def notes(result: TextScore) -> Iterator[str]:
    if result.unknown_tokens:
        yield (
            f"{result.unknown_tokens:,} tokens are the tokenizer's unknown token, "
            "so the figures understate the cost of the text"
        )
    if result.dropped_bytes:
        yield (
            f"the tokenizer drops {result.dropped_bytes:,} bytes of the text; "
            "they are not scored, and bits per byte leaves them out"
        )
    if result.truncated_prompts:
        yield (
            f"{result.truncated_prompts:,} of the prompts lost their beginning, "
            f"to fit the context of {result.context:,} tokens"
        )
    if result.split_tokens:
        yield (
            f"{result.split_tokens:,} of the prompts end inside a token, whose rest is not scored, "
            "as in lm-evaluation-harness; end a prompt between words"
        )


def facts(result: TextScore, unit: Unit) -> list[tuple[str, str]]:
    def counted(count: int, scored: int) -> str:
        return f"{count:,}" + (f" ({scored:,} scored)" if scored != count else "")

    units = dict.fromkeys([Unit.BITS, Unit.NATS, unit])
    mean = result.nats / result.scored_tokens
    head = "fused head" if result.fused else "its own logits"
    return [
        *_accuracies(result),
        ("bits per byte", number(result.bits_per_byte)),
        ("perplexity", f"{number(result.perplexity)} a token"),
        ("cross-entropy", ", ".join(f"{number(in_unit(mean, u))} {u}" for u in units) + " a token"),
        *_standard_errors(result, unit),
        ("total", ", ".join(f"{in_unit(result.nats, u):,.3f} {u}" for u in units)),
        *_greedy(result),
        ("tokens", counted(result.tokens, result.scored_tokens)),
        ("bytes", counted(result.bytes, result.scored_bytes)),
        ("characters", f"{result.characters:,}"),
        ("documents", f"{result.documents:,}"),
        ("protocol", _protocol(result)),
        ("model", f"{result.model}, {result.dtype} on {result.device}, {head}"),
    ]


def comparison_title(result: TextScore, other: Comparison) -> str:
    return f"Against {other.model}" + (f" in {other.dtype}" if other.dtype != result.dtype else "")


def comparison_facts(other: Comparison, unit: Unit) -> list[tuple[str, str]]:
    def with_error(mean: float, error: float | None) -> str:
        spread = "" if error is None else f" (standard error {number(in_unit(error, unit))})"
        return f"{number(in_unit(mean, unit))} {unit} a token{spread}"

    median, high, most = (number(in_unit(getattr(other, n), unit)) for n in _DIVERGENCES[1:])
    divergence = with_error(other.kl_divergence, other.kl_standard_error)
    difference = with_error(other.difference, other.difference_standard_error)
    return [
        ("KL divergence", f"{divergence}, KL(first, second)"),
        ("its spread", f"median {median}, 99th percentile {high}, maximum {most}"),
        ("same top token", f"{other.top_token_agreement:.2%}"),
        ("difference", f"{difference}, second less first"),
        *_accuracies(other),
        ("bits per byte", number(other.bits_per_byte)),
        ("perplexity", f"{number(other.perplexity)} a token"),
    ]


def _accuracies(figures: Figures) -> Iterator[tuple[str, str]]:
    for name, share, error in (
        ("accuracy", figures.accuracy, figures.accuracy_standard_error),
        ("by length", figures.normalized_accuracy, figures.normalized_accuracy_standard_error),
    ):
        if share is not None:
            yield name, f"{share:.2%}" + ("" if error is None else f" (standard error {error:.2%})")


def _standard_errors(figures: Figures, unit: Unit) -> Iterator[tuple[str, str]]:
    a_token, a_byte = figures.standard_error, figures.bits_per_byte_standard_error
    if a_token is not None and a_byte is not None:
        both = f"{number(in_unit(a_token, unit))} {unit} a token, {number(a_byte)} bits a byte"
        yield "std. error", both


def _greedy(result: TextScore) -> Iterator[tuple[str, str]]:
    if replies := [document.greedy for document in result.by_document if document.prompted]:
        yield "greedy", f"{sum(replies):,} of {len(replies):,} are the model's likeliest tokens"


def _protocol(result: TextScore) -> str:
    if result.protocol not in _PROTOCOLS:
        return f"replies after their prompts, context {result.context}"
    prefix = f"after {result.prefix_token}" if result.prefix_token else "no prefix token"
    name = _PROTOCOLS[result.protocol]
    return f"{name}, context {result.context}, stride {result.stride}, {prefix}"


def _document_figures(document: ScoredDocument) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "nats": document.nats,
        "tokens": document.scored_tokens,
        "bytes": document.scored_bytes,
        "greedy": document.greedy,
    }
    if isinstance(document, ScoredQuestion):
        names = ("choice_nats", "answer", "chosen", "chosen_normalized")
        figures |= {name: getattr(document, name) for name in names}
    return figures


def _listing(result: TextScore, by: str, unit: Unit) -> Iterator[dict[str, Any]]:
    for index, document in enumerate(result.by_document, start=1):
        for text, start, stop, nats in document.spans(by):
            value = None if nats is None else in_unit(nats, unit)
            yield {
                "document": index,
                "start": start,
                "stop": stop,
                "text": text,
                "surprisal": value,
            }


def _print_listing(result: TextScore, by: str, unit: Unit) -> None:
    """Line by line: a table would be laid out whole, and a book has a million rows."""
    print(f"{'document':>8}  {'byte':>9}  {unit:>12}  {by}")
    for row in _listing(result, by, unit):
        value = "-" if row["surprisal"] is None else number(row["surprisal"])
        print(f'{row["document"]:>8}  {row["start"]:>9}  {value:>12}  "{printable(row["text"])}"')
    print()
