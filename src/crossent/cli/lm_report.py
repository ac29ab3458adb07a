"""The report of `crossent lm`, for the terminal and as JSON."""

from collections.abc import Iterator
from typing import Any

from crossent.cli.lm_comparison import comparison_tables, in_unit
from crossent.cli.options import Unit
from crossent.cli.render import (
    number,
    print_facts,
    print_heading,
    print_json,
    print_table,
    printable,
)
from crossent.evaluate.language_model.output import document_figures
from crossent.evaluate.language_model.report import ModelMetrics, TextScore

_PROTOCOLS = {
    "rolling": "rolling (lm-evaluation-harness)",
    "hf": "hf (Hugging Face guide)",
    "llama.cpp": "llama.cpp (llama-perplexity)",
}
# Python gives these in nats, and the JSON in the unit that was asked for.
_IN_UNIT = (
    *("kl_divergence", "kl_median", "kl_99th_percentile", "kl_99_9th_percentile", "kl_maximum"),
    *("standard_error", "kl_standard_error", "difference", "difference_standard_error"),
)


def print_report(result: TextScore, by: str | None, unit: Unit) -> None:
    """Print the listing of `by`, if that is given, and then the figures."""
    if by is not None:
        _print_listing(result, by, unit)
    print_facts(facts(result, unit))
    for table in comparison_tables(result, unit):
        print_heading(table.title)
        print_table(table.header, table.rows, table.align)


def print_as_json(result: TextScore, by: str | None, unit: Unit, *, lists_documents: bool) -> None:
    """Print the result as JSON, with `by_document` only if `lists_documents`."""

    def converted(values: dict[str, Any]) -> dict[str, Any]:
        return values | {n: in_unit(values[n], unit) for n in _IN_UNIT if values.get(n) is not None}

    def as_dict(figures: ModelMetrics) -> dict[str, Any]:
        values = converted(vars(figures))
        values["cross_entropy"] = in_unit(figures.nats / result.scored_tokens, unit)
        if "worst_tokens" in values:
            values["worst_tokens"] = [converted(vars(each)) for each in values["worst_tokens"]]
        documents = values.pop("by_document")
        if lists_documents:
            values["by_document"] = [converted(document_figures(each)) for each in documents]
        return values

    report = as_dict(result)
    report["comparisons"] = list(map(as_dict, result.comparisons))
    if result.comparisons:
        report["against"] = report["comparisons"][0]
    if by is not None:
        report |= {"by": by, "spans": list(_listing(result, by, unit))}
    print_json(report, unit=unit)


def notes(result: TextScore) -> Iterator[str]:
    """Yield a warning for each thing that makes the figures less exact than they look."""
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
    """Return the report's lines as names and values."""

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
        *([("skipped", f"{result.skipped:,} that cannot be scored")] if result.skipped else []),
        ("protocol", _protocol(result)),
        ("model", f"{result.model}, {result.dtype} on {result.device}, {head}"),
        ("runtime", result.runtime),
    ]


def _accuracies(figures: ModelMetrics) -> Iterator[tuple[str, str]]:
    for name, share, error in (
        ("accuracy", figures.accuracy, figures.accuracy_standard_error),
        ("by length", figures.normalized_accuracy, figures.normalized_accuracy_standard_error),
    ):
        if share is not None:
            yield name, f"{share:.2%}" + ("" if error is None else f" (standard error {error:.2%})")


def _standard_errors(figures: ModelMetrics, unit: Unit) -> Iterator[tuple[str, str]]:
    per_token, per_byte = figures.standard_error, figures.bits_per_byte_standard_error
    if per_token is not None and per_byte is not None:
        both = f"{number(in_unit(per_token, unit))} {unit} a token, {number(per_byte)} bits a byte"
        yield "std. error", both


def _greedy(result: TextScore) -> Iterator[tuple[str, str]]:
    if result.replies:
        count = f"{result.greedy_replies:,} of {result.replies:,}"
        yield "greedy", f"{count} are the model's likeliest tokens"


def _protocol(result: TextScore) -> str:
    if result.protocol not in _PROTOCOLS:
        return f"replies after their prompts, context {result.context}"
    prefix = f"after {result.prefix_token}" if result.prefix_token else "no prefix token"
    name = _PROTOCOLS[result.protocol]
    return f"{name}, context {result.context}, stride {result.stride}, {prefix}"


def _listing(result: TextScore, by: str, unit: Unit) -> Iterator[dict[str, Any]]:
    """Yield each token, word or character, as the JSON's `spans` has it."""
    for index, document in enumerate(result.by_document, start=1):
        divergences = [each.divergence_spans(by) for each in document.comparisons]
        for spans in zip(document.spans(by), *divergences, strict=True):
            surprisal, *kl = (None if s.nats is None else in_unit(s.nats, unit) for s in spans)
            row = {"document": index, "start": spans[0].start, "stop": spans[0].stop}
            compared = {"kl_divergence": kl[0], "kl_divergences": kl} if kl else {}
            yield row | {"text": spans[0].text, "surprisal": surprisal} | compared


def _print_listing(result: TextScore, by: str, unit: Unit) -> None:
    """Print line by line, because a table is laid out whole and a book has a million rows."""
    titles = [unit, *(f"KL {index + 1}" for index in range(len(result.comparisons)))]
    print(f"{'document':>8}  {'byte':>9}", *(f"{title:>12}" for title in titles), by, sep="  ")
    for row in _listing(result, by, unit):
        values = [row["surprisal"], *row.get("kl_divergences", ())]
        cells = (f"{'-' if value is None else number(value):>12}" for value in values)
        text = f'"{printable(row["text"])}"'
        print(f"{row['document']:>8}  {row['start']:>9}", *cells, text, sep="  ")
    print()
