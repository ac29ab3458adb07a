"""A whole run: from a stream of records to the totals, and to the output as it goes."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossent.evaluate.language_model.options import Options, is_reference
from crossent.evaluate.language_model.output import Output
from crossent.evaluate.language_model.ranks import Ranks
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.report import SkippedRecord, TextScore
from crossent.evaluate.language_model.stream import RecordBuffer, buffers, run_buffers
from crossent.evaluate.language_model.surprisal import ScoredDocument
from crossent.evaluate.language_model.totals import RunTotals
from crossent.evaluate.progress import Progress
from crossent.extras import needs_extra

if TYPE_CHECKING:
    from crossent.evaluate.language_model.scorer import Scorer


def open_scorer(model: Any, options: Options, *, resumable: bool = False) -> "Scorer":
    # Only now, so that a mistake is reported without the wait for PyTorch.
    with needs_extra("hf"):
        from crossent.evaluate.language_model.scorer import Scorer
    return Scorer(model, options, resumable=resumable)


def save_reference(
    model: Any,
    records: Iterator[Record] | None,
    options: Options,
    folder: Path,
    ranks: Ranks,
    progress: Progress,
) -> Options:
    """Every rank calls this, and rank 0 with the records. Gives the options to score it with."""
    if is_reference(model):
        raise ValueError(f"{model} is a saved reference already; to have another, copy its folder")
    scorer = open_scorer(model, replace(options, against=[]), resumable=not ranks.rank)
    from crossent.evaluate.language_model.reference.saving import ReferenceWriter

    saving = ReferenceWriter(scorer, folder)
    if records is None:
        ranks.serve(saving.save_part)
    else:
        saving.lead(records, ranks, progress)
    return replace(options, skip_bad=True)


def score_corpus(
    scorer: "Scorer",
    records: Iterator[Record],
    ranks: Ranks,
    progress: Progress,
    *,
    keeps_documents: bool,
    output: Output | None = None,
    on_skip: Callable[[SkippedRecord], None] = lambda _: None,
) -> TextScore:
    """Rank 0 calls this, while the others serve `scorer.score`.

    With `keeps_documents` the result has `by_document`, whose memory grows with the input.
    """
    with closing(_Results(scorer, output, on_skip)) as results:
        every, documents = buffers(records, scorer.buffer_scale), []
        waiting = results.unfinished(every, keeps_documents)
        for buffer, found in run_buffers(scorer.score, waiting, ranks, progress):
            results.add(buffer, found)
            if keeps_documents:
                documents += [each for each in found if isinstance(each, ScoredDocument)]
        ranks.release()
        return results.totals.result(documents)


def skip_or_raise(record: Record, error: ValueError, options: Options) -> SkippedRecord:
    """Raises the error, unless bad records are skipped."""
    if not options.skip_bad:
        raise error
    return SkippedRecord(record.file, record.line, str(error))


class _Results:
    """Counts each record once: from its line of an earlier run's output, or as it is scored."""

    def __init__(
        self, scorer: "Scorer", output: Output | None, on_skip: Callable[[SkippedRecord], None]
    ) -> None:
        self._scorer, self._output, self._on_skip = scorer, output, on_skip
        self.totals = RunTotals(scorer.facts, scorer.tokenizing, str(scorer.first.device))
        self._recalled: dict[int, int] = {}
        """For each buffer that is being scored, how many of its records are counted already."""

    def unfinished(self, every: Iterator[RecordBuffer], needs_all: bool) -> Iterator[RecordBuffer]:
        """Count the records that the output has, and give the buffers that are still needed.

        One that was done in part is scored whole, so that its batches are the same as ever.
        """
        for buffer in every:
            recalled = sum(map(self._recall, buffer.records))
            if recalled < len(buffer.records) or needs_all:
                self._recalled[buffer.number] = recalled
                yield buffer
        if self._output is not None and self._output.has_more:
            raise self._output.lost_record(None)

    def add(self, buffer: RecordBuffer, found: list[ScoredDocument | ValueError]) -> None:
        recalled = self._recalled.pop(buffer.number)
        for record, result in zip(buffer.records[recalled:], found[recalled:], strict=False):
            if isinstance(result, ValueError):
                self._skip(record, result)
                continue
            summary = self.totals.summarize(result)
            self.totals.add(record, summary)
            if self._output is not None:
                self._output.add(record, result, summary)
        if self._output is not None:
            self._output.flush()

    def close(self) -> None:
        self.totals.close()
        if self._output is not None:
            self._output.close()

    def _recall(self, record: Record) -> bool:
        """Whether an earlier run has dealt with the record, which is then counted."""
        output = self._output
        if output is None or not output.has_more:
            return False
        if (summary := output.recall(record)) is not None:
            self.totals.add(record, summary)
        elif isinstance(error := self._scorer.tokenize(record), ValueError):
            self._skip(record, error)  # It has no line, as it was skipped then too.
        else:
            raise output.lost_record(record)
        return True

    def _skip(self, record: Record, error: ValueError) -> None:
        skipped = skip_or_raise(record, error, self._scorer.options)
        self.totals.skip(skipped)
        self._on_skip(skipped)
