"""Adds up the figures of a whole run, one document at a time, in memory that does not grow."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from crossent.evaluate.language_model.quantiles import Quantiles
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.report import (
    ModelInfo,
    ModelMetrics,
    SkippedRecord,
    TextComparison,
    TextScore,
    WorstToken,
)
from crossent.evaluate.language_model.summaries import WORST_TOKENS, Summary, decoded, summarize
from crossent.evaluate.language_model.surprisal import ScoredDocument, exp
from crossent.evaluate.language_model.tokenizing import DocumentTokenizer
from crossent.evaluate.standard_errors import ratio_standard_error

_MOST_LISTED = 1000
_COUNTS = (
    *("tokens", "bytes", "characters", "replies", "greedy_replies"),
    *("unknown_tokens", "dropped_bytes", "truncated_prompts", "split_tokens"),
)
_TOO_SHORT = {
    "hf": "--protocol hf needs two tokens, as the first is context only",
    "llama.cpp": "--protocol llama.cpp scores whole windows only, and no text fills the context",
}


class _Sums:
    """Sums of named values over independent units, and of their products for standard errors.

    A unit is a document, because the tokens within one are not independent.
    """

    def __init__(self) -> None:
        self.units = 0
        self._index: dict[str, int] = {}
        self._sums, self._products = np.zeros(0), np.zeros((0, 0))

    def add(self, unit: Mapping[str, float]) -> None:
        if not self.units:
            self._index = {name: index for index, name in enumerate(unit)}
            self._sums, self._products = np.zeros(len(unit)), np.zeros((len(unit), len(unit)))
        values = np.array([float(unit[name]) for name in self._index])
        with np.errstate(invalid="ignore", over="ignore"):
            self._sums += values
            self._products += np.outer(values, values)
        self.units += 1

    def total(self, name: str) -> float:
        return float(self._sums[self._index[name]]) if self.units else 0.0

    def ratio(self, name: str, per: str) -> float:
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(np.divide(self.total(name), self.total(per)))

    def error(self, name: str, per: str) -> float | None:
        """Return the standard error of `ratio(name, per)`, or `None` for one unit."""
        x, n, ratio = self._index[name], self._index[per], self.ratio(name, per)
        products = self._products
        with np.errstate(invalid="ignore"):
            squares = products[x, x] - 2 * ratio * products[x, n] + ratio * ratio * products[n, n]
        return ratio_standard_error(float(np.maximum(squares, 0)), self.units, self.total(per))


class RunTotals:
    """Takes each document's `Summary`, and gives the run's `TextScore` at the end."""

    def __init__(self, models: list[ModelInfo], tokenizing: DocumentTokenizer, device: str) -> None:
        self._models, self._tokenizing, self._device = models, tokenizing, device
        self._counts: Counter[str] = Counter()
        self._shortcuts: set[str] = set()
        self._documents, self._blocks, self._questions = _Sums(), _Sums(), _Sums()
        self._quantiles = [Quantiles() for _ in models[1:]]
        self._worst: list[list[WorstToken]] = [[] for _ in models[1:]]
        self._skipped: list[SkippedRecord] = []

    def summarize(self, document: ScoredDocument) -> Summary:
        """Return what `add` needs of the document that comes next."""
        floors = [w[-1].kl_divergence if len(w) == WORST_TOKENS else 0.0 for w in self._worst]
        is_first, vocabulary = not self._documents.units, self._tokenizing.vocabulary
        return summarize(document, vocabulary, may_be_alone=is_first, floors=floors)

    def add(self, record: Record, summary: Summary) -> None:
        """Count one document, whether it was scored now or by an earlier run."""
        self._counts.update(summary["counts"], documents=1)
        self._shortcuts.update(summary["shortcuts"])
        if "sums" in summary:
            self._documents.add(summary["sums"])
        if "choices" in summary:
            self._questions.add(summary["choices"])
        blocks = summary.get("blocks", {})
        for block in zip(*blocks.values(), strict=True):
            self._blocks.add(dict(zip(blocks, block, strict=True)))
        for quantiles, divergences in zip(
            self._quantiles, summary.get("divergences", ()), strict=False
        ):
            quantiles.add(decoded(divergences))
        for worst, tokens in zip(self._worst, summary.get("worst", ()), strict=False):
            worst += [_worst_token(record, fields) for fields in tokens]
            worst.sort(key=lambda token: -token.kl_divergence)
            del worst[WORST_TOKENS:]

    def skip(self, skipped: SkippedRecord) -> None:
        self._counts["skipped"] += 1
        if len(self._skipped) < _MOST_LISTED:
            self._skipped.append(skipped)

    def close(self) -> None:
        for quantiles in self._quantiles:
            quantiles.close()

    def result(self, by_document: list[ScoredDocument]) -> TextScore:
        """Return the run's result. `by_document` is empty if the documents were not kept."""
        counts, tokenizing = self._counts, self._tokenizing
        if not self._documents.units:
            raise ValueError(self._why_nothing_was_scored())
        has_text = counts["documents"] > counts["replies"]
        vocabulary = tokenizing.vocabulary
        lead = vocabulary.lead(tokenizing.protocol) if has_text else []
        return TextScore(
            **vars(self._figures(0, by_document)),
            **{name: counts[name] for name in ("documents", *_COUNTS, "skipped")},  # type: ignore[arg-type]
            questions=self._questions.units,
            scored_tokens=int(self._documents.total("tokens")),
            scored_bytes=int(self._documents.total("bytes")),
            skipped_records=self._skipped,
            protocol=tokenizing.protocol if has_text else "loglikelihood",
            context=tokenizing.context,
            stride=tokenizing.stride,
            prefix_token=vocabulary.tokenizer.convert_ids_to_tokens(lead[0]) if lead else None,
            device=self._device,
            fused="fused" in self._shortcuts,
            batched="batched" in self._shortcuts,
            shared_prompts="shared_prompts" in self._shortcuts,
            comparisons=[
                self._comparison(number, [each.comparisons[number - 1] for each in by_document])
                for number in range(1, len(self._models))
            ],
        )

    def _why_nothing_was_scored(self) -> str:
        if self._counts["tokens"]:
            return _TOO_SHORT[self._tokenizing.protocol]
        cause = f", and records were skipped: {self._skipped[0].reason}" if self._skipped else ""
        return f"there is no text to score{cause}"

    def _mean(self, name: str, per: str = "tokens") -> tuple[float, float | None]:
        """Return a mean and its standard error, which for one document comes from its blocks."""
        units = self._documents if self._documents.units > 1 else self._blocks
        return self._documents.ratio(name, per), units.error(name, per)

    def _share(self, name: str) -> tuple[float | None, float | None]:
        """Return a share of the questions and its standard error, both `None` without any."""
        if not self._questions.units:
            return None, None
        return self._questions.ratio(name, "questions"), self._questions.error(name, "questions")

    def _figures(self, number: int, by_document: list[ScoredDocument]) -> ModelMetrics:
        """Return the figures of model `number`, where 0 is the first model."""
        mean, error = self._mean(f"{number}.nats")
        per_byte, byte_error = self._mean(f"{number}.nats", "bytes")
        accuracy, accuracy_error = self._share(f"{number}.right")
        by_length, by_length_error = self._share(f"{number}.right_by_length")
        return ModelMetrics(
            **vars(self._models[number]),
            nats=self._documents.total(f"{number}.nats"),
            standard_error=error,
            perplexity=exp(mean),
            perplexity_standard_error=_times(error, exp(mean)),
            bits_per_byte=per_byte / math.log(2),
            bits_per_byte_standard_error=_times(byte_error, 1 / math.log(2)),
            accuracy=accuracy,
            accuracy_standard_error=accuracy_error,
            normalized_accuracy=by_length,
            normalized_accuracy_standard_error=by_length_error,
            by_document=by_document,
        )

    def _comparison(self, number: int, by_document: list[ScoredDocument]) -> TextComparison:
        divergence, divergence_error = self._mean(f"{number}.kl")
        difference, difference_error = self._mean(f"{number}.difference")
        change, change_error = self._mean(f"{number}.change")
        quantiles = self._quantiles[number - 1]
        median, percentile_99, percentile_99_9, maximum = quantiles.at([0.5, 0.99, 0.999, 1.0])
        mean_squared_change = self._documents.ratio(f"{number}.squared_change", "tokens")
        return TextComparison(
            **vars(self._figures(number, by_document)),
            kl_divergence=divergence,
            kl_standard_error=divergence_error,
            kl_median=median,
            kl_99th_percentile=percentile_99,
            kl_99_9th_percentile=percentile_99_9,
            kl_maximum=maximum,
            top_token_agreement=self._documents.ratio(f"{number}.same_top", "tokens"),
            difference=difference,
            difference_standard_error=difference_error,
            perplexity_ratio=exp(difference),
            perplexity_ratio_standard_error=_times(difference_error, exp(difference)),
            probability_change=change,
            probability_change_standard_error=change_error,
            probability_change_rms=mean_squared_change**0.5,
            flips=int(self._questions.total(f"{number}.flips")),
            flips_to_wrong=int(self._questions.total(f"{number}.flips_to_wrong")),
            flips_to_right=int(self._questions.total(f"{number}.flips_to_right")),
            worst_tokens=self._worst[number - 1],
        )


def _times(error: float | None, factor: float) -> float | None:
    return None if error is None else error * factor


def _worst_token(record: Record, fields: dict[str, Any]) -> WorstToken:
    # JSON has no infinity, so a stored summary may spell a number.
    numbers = ("kl_divergence", "first_probability", "probability")
    fields = fields | {name: float(fields[name]) for name in numbers}
    return WorstToken(record.file, record.line, **fields)
