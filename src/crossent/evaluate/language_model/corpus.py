"""Drives a whole run, for the command and for Python alike.

`start_run` opens the models. `score_corpus` then takes the records through them, adds up the
totals, and writes or resumes the output.
"""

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


def start_run(
    model: Any,
    records: Iterator[Record] | None,
    options: Options,
    ranks: Ranks,
    progress: Progress,
    *,
    save: Path | None = None,
    resumable: bool = False,
) -> tuple["Scorer", Iterator[Record]]:
    """Open the models, and return their scorer with the records that it is to score.

    Every rank calls this. `records` is `None` on all but rank 0, and for a saved reference, which
    has its own. With `save`, a reference is saved there first and then takes the model's place.
    `resumable` is as in `Scorer`.
    """
    if save is not None:
        _save_reference(model, records, options, save, ranks, progress)
        # The reference lists any bad records, which have been allowed or reported by now.
        model, records, options = save, None, replace(options, skip_bad=True)
    scorer = _open_scorer(model, options, resumable=resumable and ranks.is_leader)
    if records is None:
        records = scorer.saved_records() if ranks.is_leader else iter(())
    return scorer, records


def _open_scorer(model: Any, options: Options, *, resumable: bool) -> "Scorer":
    # It is imported only now, so that a mistake is reported without the wait for PyTorch.
    with needs_extra("hf"):
        from crossent.evaluate.language_model.scorer import Scorer
    return Scorer(model, options, resumable=resumable)


def _save_reference(
    model: Any,
    records: Iterator[Record] | None,
    options: Options,
    folder: Path,
    ranks: Ranks,
    progress: Progress,
) -> None:
    if is_reference(model):
        raise ValueError(f"{model} is a saved reference already; to have another, copy its folder")
    scorer = _open_scorer(model, replace(options, against=[]), resumable=ranks.is_leader)
    from crossent.evaluate.language_model.reference.saving import ReferenceWriter

    writer = ReferenceWriter(scorer, folder)
    if records is None:
        ranks.serve(writer.save_part)
    else:
        writer.save_all(records, ranks, progress)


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
    """Score the records and return the totals. The other ranks meanwhile serve `scorer.score`.

    With `keeps_documents` the result has `by_document`, whose memory grows with the input.
    `on_skip` is called with each record that is skipped.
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
    """Return the record as skipped if the options allow that, and otherwise raise its error."""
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
        """Count the records that the output has, and yield the buffers that are still needed.

        A buffer that was done in part is scored whole, so that its batches are those of an unbroken
        run. With `needs_all`, the finished buffers are scored again too.
        """
        for buffer in every:
            recalled = sum(map(self._recall, buffer.records))
            if recalled < len(buffer.records) or needs_all:
                self._recalled[buffer.number] = recalled
                yield buffer
        if self._output is not None and self._output.has_more:
            raise self._output.lost_record(None)

    def add(self, buffer: RecordBuffer, found: list[ScoredDocument | ValueError]) -> None:
        """Count and write a buffer's results, apart from those that were recalled."""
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
        """Count the record if an earlier run dealt with it, and return whether one did."""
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
