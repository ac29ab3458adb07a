"""The `Scorer`, which holds a run's open models and scores one buffer of records at a time."""

import gc
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from crossent.evaluate.language_model.batcher import Batcher
from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.heads import from_logits, piece_rows
from crossent.evaluate.language_model.options import Options
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.report import ModelInfo
from crossent.evaluate.language_model.rows import BatchRow, rows_of
from crossent.evaluate.language_model.runtimes.opening import open_model
from crossent.evaluate.language_model.runtimes.runtime import Runtime
from crossent.evaluate.language_model.runtimes.saved import SavedModel
from crossent.evaluate.language_model.stream import RecordBuffer
from crossent.evaluate.language_model.surprisal import Predictions, ScoredDocument, scored_document
from crossent.evaluate.language_model.texts import TokenizedDocument
from crossent.evaluate.language_model.tokenizing import DocumentTokenizer
from crossent.evaluate.language_model.tokens import token_edges
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import check_windows
from crossent.evaluate.progress import Progress, no_progress

# These are the defaults of lm-evaluation-harness for a model without a limit, and of llama.cpp.
_CONTEXT_IF_UNLIMITED, _LLAMA_CPP_CONTEXT = 2048, 512
# An accelerator needs more documents to fill its batches with similar lengths. Several candidates
# are each loaded again for every buffer, so a buffer must take much longer than loading.
_ACCELERATOR_SCALE, _RELOADING_SCALE = 16, 32


class _ModelSummary(NamedTuple):
    """What is kept of a candidate while it is not in memory."""

    facts: ModelInfo
    longest_context: int | None
    digest: str | None


class Scorer:
    """Holds the first model and one candidate at a time, so that only two need fit in memory."""

    def __init__(self, model: Any, options: Options, *, resumable: bool = False) -> None:
        """Open the models. `resumable` also takes their checksums, which rereads their files."""
        self.options = options
        self.first = first = open_model(model, options)
        self._open: tuple[int, Runtime] | None = None
        # Each is opened now, so that a wrong one is refused before any work is done.
        models = [_summarize(first, resumable)]
        models += [_summarize(self._candidate(i), resumable) for i in range(len(options.against))]
        self.facts = [each.facts for each in models]
        self.vocabulary = Vocabulary(first.tokenizer)
        self.digest = None
        """If the run is resumable, a checksum of the models and the tokenizer."""
        if resumable:
            self.digest = digest([self.vocabulary.digest(), *(each.digest for each in models)])
        protocol, context, stride = self._windows(models)
        has_encoder = first.decoder_start is not None
        self.tokenizing = DocumentTokenizer(self.vocabulary, protocol, context, stride, has_encoder)
        self._batchers = [Batcher(options.batch_size) for _ in options.against or [None]]

    @property
    def buffer_scale(self) -> int:
        """The factor by which buffers should be larger than the default, for these models."""
        scale = 1 if self.first.device.type == "cpu" else _ACCELERATOR_SCALE
        return scale * (_RELOADING_SCALE if len(self.options.against) > 1 else 1)

    def tokenize(self, record: Record) -> TokenizedDocument | ValueError:
        """Return the record's tokens, or its error if it cannot be scored."""
        content = record.content
        if isinstance(content, ValueError | TokenizedDocument):
            return content
        try:
            return self.tokenizing(content, record.place)
        except ValueError as error:
            return error

    def saved_records(self) -> Iterator[Record]:
        """Return the records of the first model, which must be a saved reference."""
        assert isinstance(self.first, SavedModel)
        return self.first.reference.records()

    def score(
        self, buffer: RecordBuffer, progress: Progress = no_progress
    ) -> list[ScoredDocument | ValueError]:
        """Return each record's result. Without `skip_bad`, the first error ends the list."""
        tokenized = list(self._until_bad(map(self.tokenize, buffer.records)))
        documents = [each for each in tokenized if isinstance(each, TokenizedDocument)]
        for text in (text for each in documents for text in each.texts):
            if self.options.needs_spans and text.tokens.data:
                token_edges(text.tokens)  # This raises now, and not after the whole run.
        predictions, shortcuts = self._predict(documents, progress)
        starts = accumulate((each.slot_count for each in documents), initial=0)
        return [
            each
            if isinstance(each, ValueError)
            else scored_document(each, predictions, next(starts), shortcuts)
            for each in tokenized
        ]

    def rows(self, documents: list[TokenizedDocument], start: int) -> list[BatchRow]:
        """Return the documents' rows, with slots that count on from `start`."""
        rows, context = [], self.tokenizing.context
        for document in documents:
            rows += rows_of(document, start, self.first.decoder_start, context)
            start += document.slot_count
        return rows

    def _until_bad(
        self, results: Iterable[TokenizedDocument | ValueError]
    ) -> Iterator[TokenizedDocument | ValueError]:
        for result in results:
            yield result
            if isinstance(result, ValueError) and not self.options.skip_bad:
                return

    def _predict(
        self, documents: list[TokenizedDocument], progress: Progress
    ) -> tuple[list[Predictions], frozenset[str]]:
        """Return each model's predictions for all the documents' slots, and the shortcuts taken."""
        first, count = self.first, sum(each.slot_count for each in documents)
        start = documents[0].first_slot if documents else 0
        if isinstance(first, SavedModel) and not self.options.against:
            return [first.reference.predictions(start, count)], first.reference.shortcuts
        rows = self.rows(documents, start)
        predictions = [Predictions.empty(count, compared=i > 0) for i in range(len(self.facts))]
        done, total = 0, len(self._batchers) * sum(w.length for row in rows for w in row)
        if not rows:
            return predictions, frozenset()
        progress(done, total)
        for index, batcher in enumerate(self._batchers):
            for tokens in self._run(index, batcher, rows, predictions, start):
                progress(done := done + tokens, total)
        shortcuts = [batcher.taken for batcher in self._batchers]
        return predictions, frozenset(["fused"] if first.fused else []).union(*shortcuts)

    def _run(
        self,
        index: int,
        batcher: Batcher,
        rows: list[BatchRow],
        into: list[Predictions],
        start: int,
    ) -> Iterator[int]:
        """Run the first model, with candidate `index` if any, and store the results `into`.

        The slot `start` is index 0 of the results. It yields each batch's number of tokens, for the
        progress.
        """
        first = self.first
        models, measure, results = [first], first.measure, into[:1]
        if self.options.against:
            models.append(self._candidate(index))
            height = piece_rows(first.classes, first.device)
            measure = partial(from_logits, [model.logits for model in models], rows=height)
            results.append(into[index + 1])
        for model in models:
            check_tokens(model, rows)
        with first.running(), models[-1].running():
            for batch, measured in batcher.run(models, measure, rows):
                for which, result in enumerate(results):
                    result.surprisal[batch.slots - start] = -measured.log_prob[which]
                    result.top[batch.slots - start] = measured.top[which]
                    if result.divergence is not None:
                        result.divergence[batch.slots - start] = measured.divergence[which]
                yield sum(window.length for window in batch.windows)

    def _candidate(self, index: int) -> Runtime:
        """Return a candidate, loading it in place of the one that is open."""
        if self._open is not None and self._open[0] != index:
            self._open = None
            gc.collect()  # A model refers to itself, and must be gone before the next is loaded.
        if self._open is None:
            self._open = index, open_model(self.options.against[index], self.options, self.first)
        return self._open[1]

    def _windows(self, models: list[_ModelSummary]) -> tuple[str, int, int]:
        """Return the protocol, context and stride, from the options and the models' limits."""
        options = self.options
        protocol, context, stride = options.protocol or "rolling", options.context, options.stride
        if isinstance(self.first, SavedModel):
            protocol, context, stride = self.first.windows(options)
        limits = [
            (each.longest_context, each.facts.model) for each in models if each.longest_context
        ]
        longest, name = min(limits, default=(None, ""))
        if context is None and protocol == "llama.cpp":
            context = min(_LLAMA_CPP_CONTEXT, longest or _LLAMA_CPP_CONTEXT)
        context = context or longest or _CONTEXT_IF_UNLIMITED
        if longest is not None and context > longest:
            raise ValueError(f"--context is {context}, but {name} takes at most {longest} tokens")
        check_windows(protocol, context, stride or context)
        return protocol, context, stride or context


def check_tokens(model: Runtime, rows: list[BatchRow]) -> None:
    """Raise a `ValueError` if the rows hold a token that the model does not have."""
    parts = (ids for row in rows for w in row for ids in (w.source, w.inputs, w.targets))
    if (largest := max(int(ids.max(initial=0)) for ids in parts)) >= model.token_limit:
        raise ValueError(
            f"the tokenizer gave token {largest}, but {model.facts.model} has only "
            f"{model.token_limit}: they do not belong together"
        )


def _summarize(model: Runtime, resumable: bool) -> _ModelSummary:
    return _ModelSummary(model.facts, model.longest_context, model.digest() if resumable else None)
