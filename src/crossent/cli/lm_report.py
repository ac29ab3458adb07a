"""The report of `crossent lm`, for the terminal and as JSON."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from crossent.cli.options import Unit
from crossent.cli.render import number, print_facts, print_heading, print_json, printable
from crossent.evaluate.language_model.report import Comparison, TextScore

_PROTOCOLS = {"rolling": "rolling (lm-evaluation-harness)", "hf": "hf (Hugging Face guide)"}
_DIVERGENCES = ("kl_divergence", "kl_median", "kl_99th_percentile", "kl_maximum")


def print_report(result: TextScore, by: str | None, unit: Unit) -> None:
    if by is not None:
        _print_listing(result, by, unit)
    print_facts(facts(result, unit))
    if result.against is not None:
        print_heading(f"Against {result.against.model}")
        print_facts(comparison_facts(result.against, unit))


def print_as_json(result: TextScore, by: str | None, unit: Unit) -> None:
    report = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    del report["by_document"], report["against"]
    report["cross_entropy"] = in_unit(result.nats / result.scored_tokens, unit)
    if result.against is not None:
        against = dataclasses.asdict(result.against)
        report["against"] = against | {name: in_unit(against[name], unit) for name in _DIVERGENCES}
    if by is not None:
        report |= {"by": by, "spans": list(_listing(result, by, unit))}
    print_json(report, unit=unit)


def in_unit(nats: float, unit: Unit) -> float:
    return nats / math.log(unit.base)


def facts(result: TextScore, unit: Unit) -> list[tuple[str, str]]:
    def counted(count: int, scored: int) -> str:
        return f"{count:,}" + (f" ({scored:,} scored)" if scored != count else "")

    units = dict.fromkeys([Unit.BITS, Unit.NATS, unit])
    mean = result.nats / result.scored_tokens
    prefix = f"after {result.prefix_token}" if result.prefix_token else "no prefix token"
    head = "fused head" if result.fused else "logits in pieces"
    return [
        ("bits per byte", number(result.bits_per_byte)),
        ("perplexity", f"{number(result.perplexity)} a token"),
        ("cross-entropy", ", ".join(f"{number(in_unit(mean, u))} {u}" for u in units) + " a token"),
        ("total", ", ".join(f"{in_unit(result.nats, u):,.3f} {u}" for u in units)),
        ("tokens", counted(result.tokens, result.scored_tokens)),
        ("bytes", counted(result.bytes, result.scored_bytes)),
        ("characters", f"{result.characters:,}"),
        ("documents", f"{result.documents:,}"),
        (
            "protocol",
            f"{_PROTOCOLS[result.protocol]}, context {result.context}, "
            f"stride {result.stride}, {prefix}",
        ),
        ("model", f"{result.model}, {result.dtype} on {result.device}, {head}"),
    ]


def comparison_facts(other: Comparison, unit: Unit) -> list[tuple[str, str]]:
    mean, median, high, most = (number(in_unit(getattr(other, n), unit)) for n in _DIVERGENCES)
    return [
        ("KL divergence", f"{mean} {unit} a token, KL(first, second)"),
        ("its spread", f"median {median}, 99th percentile {high}, maximum {most}"),
        ("same top token", f"{other.top_token_agreement:.2%}"),
        ("bits per byte", number(other.bits_per_byte)),
        ("perplexity", f"{number(other.perplexity)} a token"),
    ]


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
