"""Writes `--output`, a line of JSON for each document, and reads it back to resume a run.

Every line has its own checksum, so the file may have been cut anywhere. docs/corpus.md describes
the format.
"""

import json
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossent.evaluate.json_values import json_value
from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.reading.records import Record
from crossent.evaluate.language_model.summaries import Summary
from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion

if TYPE_CHECKING:
    from crossent.evaluate.language_model.scorer import Scorer

VERSION = 1
_STATE = "crossent"
_QUESTION_KEYS = ("choice_nats", "answer", "chosen", "chosen_normalized")
OWN_KEYS = (
    *("file", "line", "nats", "tokens", "bytes", "perplexity", "bits_per_byte", "greedy"),
    *("choice_nats", "chosen", "chosen_normalized", "comparisons", _STATE),
)
"""The keys that a line has of its own, which `--keep` therefore cannot copy from a record."""
_LINE_START = b'{"file": '


def document_figures(document: ScoredDocument) -> dict[str, Any]:
    """Return a document's entry in the JSON report's `by_document`."""
    figures: dict[str, Any] = {
        "nats": document.nats,
        "tokens": document.scored_tokens,
        "bytes": document.scored_bytes,
        "greedy": document.greedy,
    }
    if isinstance(document, ScoredQuestion):
        figures |= {name: getattr(document, name) for name in _QUESTION_KEYS}
    if document.divergence is not None:
        figures["kl_divergence"] = document.kl_divergence
    return figures


class Output:
    """The output file of one run.

    The lines of an earlier run are first matched to their records, one by one, through `recall`.
    Nothing is written until all have been matched, so a file from another run is left as it was.
    """

    def __init__(self, path: Path, scorer: "Scorer", field: str | None, keep: list[str]) -> None:
        """`field` and `keep` are those that the records were read with."""
        self._path, self._keep = path, keep
        self._candidates = [facts.model for facts in scorer.facts[1:]]
        options = digest([scorer.tokenizing.windows, field, keep])
        self._run = {"version": VERSION, "models": scorer.digest, "options": options}
        self._end = 0
        """Where the last whole line ends."""
        self._size = path.stat().st_size if path.exists() else 0
        self._lines = self._read()
        self._next = next(self._lines, None)
        self._pending: list[str] = []

    @property
    def has_more(self) -> bool:
        """Whether a line of an earlier run still waits for its record."""
        return self._next is not None

    def recall(self, record: Record) -> Summary | None:
        """Return the next line's summary and move on, or `None` if it is another record's."""
        line = self._next
        if line is None or (line.get("file"), line.get("line")) != (record.file, record.line):
            return None
        summary: Summary = line[_STATE].get("summary")
        if line[_STATE].get("check") != _line_checksum(record, summary):
            raise self.refusal(f"is from another input, as {record.place} has changed")
        self._next = next(self._lines, None)
        return summary

    def lost_record(self, record: Record | None) -> ValueError:
        """Return the error for a line whose record is gone. `record` is there, or the end."""
        line = self._next or {}
        found = "the input ends" if record is None else f"the input has {record.place}"
        place = f"{line.get('file')}, line {line.get('line')}"
        return self.refusal(f"is from another input: it goes on with {place}, where {found}")

    def refusal(self, problem: str) -> ValueError:
        return ValueError(
            f"--output {self._path} {problem}. "
            "It is left as it was; name another file, or delete it"
        )

    def add(self, record: Record, document: ScoredDocument, summary: Summary) -> None:
        """Queue a document's line, for `flush` to write."""
        line = {"file": record.file, "line": record.line, **record.fields}
        line |= {name: line.get(name) for name in self._keep} | _figures(document)
        if document.comparisons:
            pairs = zip(self._candidates, document.comparisons, strict=True)
            line["comparisons"] = [{"model": name} | _figures(other) for name, other in pairs]
        stored = json_value(summary)
        state = self._run | {"check": _line_checksum(record, stored), "summary": stored}
        self._pending.append(json.dumps(json_value(line) | {_STATE: state}, default=str) + "\n")

    def flush(self) -> None:
        """Write the lines that were added, in place of any line that was cut short."""
        lines, self._pending = "".join(self._pending), []
        if not lines:
            return
        with self._path.open("ab") as file:
            if file.tell() != self._size:
                raise self.refusal("is being written by another run")
            file.truncate(self._end)
            self._end += file.write(lines.encode())
        self._size = self._end

    def close(self) -> None:
        self._lines.close()
        self.flush()

    def _read(self) -> Generator[dict[str, Any], None, None]:
        """Yield the whole lines of an earlier run, and stop at one that was cut short."""
        if not self._size:
            return
        with self._path.open("rb") as file:
            for number, text in enumerate(file, start=1):
                line = _parsed(text)
                begins_as_ours = text[: len(_LINE_START)] == _LINE_START[: len(text)]
                is_cut = not text.endswith(b"\n") and begins_as_ours
                if is_cut and (line is None or _STATE in line):
                    return
                if line is None or not isinstance(line.get(_STATE), dict):
                    raise self.refusal(f"is not an output of crossent lm, from line {number} on")
                self._check_run(line[_STATE])
                self._end += len(text)
                yield line

    def _check_run(self, state: dict[str, Any]) -> None:
        problems = {
            "version": f"has format version {state.get('version')}, and not {VERSION}",
            "models": "is from another model, type or tokenizer",
            "options": "is from other options (--protocol, --context, --stride, --field or --keep)",
        }
        for key, problem in problems.items():
            if state.get(key) != self._run[key]:
                raise self.refusal(problem)


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _figures(document: ScoredDocument) -> dict[str, Any]:
    means = {"perplexity": document.perplexity, "bits_per_byte": document.bits_per_byte}
    return document_figures(document) | means


def _line_checksum(record: Record, summary: Any) -> str:
    return digest([record.digest(), summary])
