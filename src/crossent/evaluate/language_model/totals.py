"""From each token's prediction to the figures of documents, and of all of them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.language_model.layout import Layout, Predictions
from crossent.evaluate.language_model.passages import Passage
from crossent.evaluate.language_model.records import Document, Question
from crossent.evaluate.language_model.report import Comparison, Figures
from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion
from crossent.evaluate.language_model.tokens import joined
from crossent.evaluate.language_model.uncertainty import ratio_error, unit_sums


class Totals:
    def __init__(
        self,
        documents: list[Document],
        passages: list[list[Passage]],
        layout: Layout,
        found: Predictions,
    ) -> None:
        self._found = found
        self._documents = [
            (document, list(zip(parts, places, strict=True)))
            for document, parts, places in zip(documents, passages, layout.places, strict=True)
        ]
        # For each document, where the tokens lie that count towards the totals.
        self._slots = [
            np.concatenate([place.start + np.flatnonzero(part.scored) for part, place in counted])
            for counted in (_counted(*each) for each in self._documents)
        ]
        self._sizes = unit_sums([np.ones(len(slots)) for slots in self._slots])

    def figures(self, model: int, name: str, dtype: str) -> Figures:
        by_document = [self._document(model, *each) for each in self._documents]
        nats, mean, error = self._mean(self._found.surprisal[model])
        bits = self._sums(self._found.surprisal[model]) / math.log(2)
        byte_counts = [_bytes_by_token(document) for document in by_document]
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            perplexity = float(np.exp(mean))
            bits_per_byte = np.divide(bits.sum(), sum(d.scored_bytes for d in by_document))
        questions = [each for each in by_document if isinstance(each, ScoredQuestion)]
        return Figures(
            name,
            dtype,
            nats,
            error,
            perplexity,
            None if error is None else perplexity * error,
            float(bits_per_byte),
            ratio_error(bits, unit_sums(byte_counts)),
            *_accuracy([(each.chosen, each.answer) for each in questions]),
            *_accuracy([(each.chosen_normalized, each.answer) for each in questions]),
            by_document,
        )

    def comparison(self, name: str, dtype: str) -> Comparison:
        found, slots = self._found, np.concatenate(self._slots)
        _, divergence, divergence_error = self._mean(found.divergence)
        with np.errstate(invalid="ignore"):
            _, difference, difference_error = self._mean(found.surprisal[1] - found.surprisal[0])
        # Without interpolation, which gives NaN next to an infinite divergence.
        spread = np.quantile(found.divergence[slots], [0.5, 0.99, 1.0], method="inverted_cdf")
        median, high, most = spread.tolist()
        return Comparison(
            **vars(self.figures(1, name, dtype)),
            kl_divergence=divergence,
            kl_standard_error=divergence_error,
            kl_median=median,
            kl_99th_percentile=high,
            kl_maximum=most,
            top_token_agreement=float((found.top[0, slots] == found.top[1, slots]).mean()),
            difference=difference,
            difference_standard_error=difference_error,
        )

    def _sums(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return unit_sums([values[slots] for slots in self._slots])

    def _mean(self, values: NDArray[np.float64]) -> tuple[float, float, float | None]:
        """The total over the scored tokens, its mean, and the mean's standard error."""
        sums = self._sums(values)
        total = float(sums.sum())
        return total, total / float(self._sizes.sum()), ratio_error(sums, self._sizes)

    def _document(
        self, model: int, document: Document, parts: list[tuple[Passage, slice]]
    ) -> ScoredDocument:
        if not isinstance(document, Question):
            return self._joined(model, parts, prompted=not isinstance(document, str))
        choices = [self._joined(model, [part], prompted=True) for part in parts]
        return ScoredQuestion(
            **vars(choices[document.answer]),
            choices=choices,
            choice_characters=[len(choice) for choice in document.choices],
            answer=document.answer,
        )

    def _joined(
        self, model: int, parts: list[tuple[Passage, slice]], *, prompted: bool
    ) -> ScoredDocument:
        def gathered(values: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate([values[place] for _, place in parts])

        tokens = joined([part.tokens for part, _ in parts])
        scored = np.concatenate([part.scored for part, _ in parts])
        greedy = bool((gathered(self._found.top[model]) == tokens.ids)[scored].all())
        scored_bytes = sum(part.scored_bytes for part, _ in parts)
        surprisal = gathered(self._found.surprisal[model])
        return ScoredDocument(tokens, surprisal, scored, scored_bytes, greedy, prompted)


def _counted(document: Document, parts: list[tuple[Passage, slice]]) -> list[tuple[Passage, slice]]:
    return [parts[document.answer]] if isinstance(document, Question) else parts


def _bytes_by_token(document: ScoredDocument) -> NDArray[np.float64]:
    """The scored bytes, shared among the scored tokens: by their edges, or else evenly."""
    edges = document.tokens.edges
    sizes = np.ones(document.scored_tokens) if edges is None else np.diff(edges)[document.scored]
    shares: NDArray[np.float64] = sizes * (document.scored_bytes / max(sizes.sum(), 1))
    return shares


def _accuracy(pairs: list[tuple[int | None, int]]) -> tuple[float | None, float | None]:
    if not pairs:
        return None, None
    right = [math.nan if chosen is None else float(chosen == answer) for chosen, answer in pairs]
    return float(np.mean(right)), ratio_error(right, np.ones(len(right)))
