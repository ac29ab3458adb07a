"""A record of the input: a document with its origin, or the reason why it is none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.documents import Document, RecordFields, as_document
from crossent.evaluate.language_model.texts import TokenizedDocument


class Record(NamedTuple):
    file: str | None
    """None for a document that was given in Python."""
    line: int
    """Counted from 1. In a table without lines it is the row."""
    place: str
    """Where it stands, for messages: "a.jsonl, line 3"."""
    content: Document | TokenizedDocument | ValueError
    """A saved reference holds its documents tokenized."""
    fields: Mapping[str, Any] = {}
    """Its id, and the other fields that the user wants beside its figures."""
    share: float | None = None
    """How much of the whole input has been read, if that is known."""

    @property
    def size(self) -> int:
        """About how many characters it holds."""
        if isinstance(self.content, TokenizedDocument):
            return sum(len(text.tokens.data) for text in self.content.texts)
        return len(str(self.content))

    def digest(self) -> str:
        """Tells it from any other record. One from a reference is covered by that one's own."""
        content = None if isinstance(self.content, TokenizedDocument) else self.content
        return digest([self.file, self.line, self.fields, content])


def as_record(
    value: Any, file: str | None, line: int, place: str, field: str | None, keep: Sequence[str]
) -> Record:
    """`value` is a row or a JSON value, or the error that reading it gave."""
    if isinstance(value, ValueError):
        return Record(file, line, place, value)
    try:
        fields = RecordFields(value if isinstance(value, Mapping) else {}, place)
        kept = {"id": fields.get("id")} if fields.has("id") else {}
        kept |= {name: fields.get(name) for name in keep if fields.key(name) is not None}
        return Record(file, line, place, as_document(value, place, field), kept)
    except ValueError as error:
        return Record(file, line, place, error)


def records_of(given: Any, field: str | None) -> Iterator[Record]:
    """The records of one document, or of any iterable of them."""
    if hasattr(given, "columns"):  # Iterating a data frame would give its columns' names.
        raise ValueError(
            'a data frame is no iterable of documents; pass frame["text"], or its rows'
        )
    values: Iterable[Any] = [given] if isinstance(given, Document | Mapping) else given
    try:
        count = len(values) if isinstance(values, Sized) else None
    except TypeError:  # A data loader has a length only if its data set has one.
        count = None
    for number, value in enumerate(values, start=1):
        record = as_record(value, None, number, f"document {number}", field, ())
        yield record._replace(share=number / count if count else None)
