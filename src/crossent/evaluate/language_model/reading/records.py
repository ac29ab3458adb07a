"""The `Record`: one item of the input, as a document or as the reason why it is not one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from crossent.evaluate.language_model.digests import digest
from crossent.evaluate.language_model.documents import Document, RecordFields, as_document
from crossent.evaluate.language_model.texts import TokenizedDocument


class Record(NamedTuple):
    """One item of the input, with where it came from.

    Attributes:
        file: Its file, or `None` for a document that was given in Python.
        line: Its line, counted from 1. In a table without lines it is the row.
        place: Both in words, such as "a.jsonl, line 3", for messages.
        content: The document, which a saved reference holds already tokenized. A bad record holds
            its error, so that it can be skipped.
        fields: Its id, and the other fields that the user wants beside its figures.
        share: The share of the whole input that has been read, if that is known.
    """

    file: str | None
    line: int
    place: str
    content: Document | TokenizedDocument | ValueError
    fields: Mapping[str, Any] = {}
    share: float | None = None

    @property
    def size(self) -> int:
        """About how many characters it holds.

        This decides where buffers end, and so which records each part of a saved reference has. It
        counts a document's `repr`, so renaming a document's class or fields would keep a saved
        reference from resuming.
        """
        if isinstance(self.content, TokenizedDocument):
            return sum(len(text.tokens.data) for text in self.content.texts)
        return len(str(self.content))

    def digest(self) -> str:
        """Return its checksum. A reference's tokens are left out, as they have their own."""
        content = None if isinstance(self.content, TokenizedDocument) else self.content
        return digest([self.file, self.line, self.fields, content])


def as_record(
    value: Any, file: str | None, line: int, place: str, field: str | None, keep: Sequence[str]
) -> Record:
    """Return the record of `value`, which is a row, a JSON value, or the error from reading one."""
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
    """Yield the records of one document, or of any iterable of them."""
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
