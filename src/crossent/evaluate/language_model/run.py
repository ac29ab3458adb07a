"""The public functions: `score_text` for the totals, and `score_documents` for a stream."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from crossent.evaluate.language_model.corpus import (
    score_corpus,
    skip_or_raise,
    start_run,
)
from crossent.evaluate.language_model.documents import Document
from crossent.evaluate.language_model.options import Options, is_reference
from crossent.evaluate.language_model.ranks import Ranks
from crossent.evaluate.language_model.reading.checks import checked_start
from crossent.evaluate.language_model.reading.records import Record, records_of
from crossent.evaluate.language_model.report import SkippedRecord, TextScore
from crossent.evaluate.language_model.stream import buffers, run_buffers
from crossent.evaluate.language_model.surprisal import ScoredDocument
from crossent.evaluate.progress import Progress, no_progress

Documents = Document | Mapping[str, Any] | Iterable[Document | Mapping[str, Any]]


def score_text(
    model: Any,
    text: Documents | None = None,
    *,
    tokenizer: Any = None,
    against: Any = None,
    against_dtype: str | None = None,
    protocol: str | None = None,
    context: int | None = None,
    stride: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    needs_spans: bool = False,
    skip_bad: bool = False,
    field: str | None = None,
    save: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> TextScore:
    """Measure a language model on a document, or on several that are each scored alone.

    This is `crossent lm`, and needs the `hf` extra. The result holds every document's tokens, so
    use `score_documents` for a corpus that would not fit in memory.

    Args:
        model: A Transformers model or adapter, loaded or by name or folder; a `.gguf` or `.onnx`
            file; or the folder of a saved reference, which brings its own documents.
        text: A document or an iterable of them. A document is a string, or a dict of "text"; of
            "prompt" and "completion"; of "prompt", "choices" and "answer"; or of "messages". A
            string is the text itself and never a path: `read_documents` reads a file.
        tokenizer: A loaded tokenizer, a name or a folder. By default it is the model's own.
        against: Another model, called a candidate, to compare with `model`; or a list of them.
        against_dtype: The type to load the candidates in. Alone, it compares `model` with itself.
        protocol: How a plain text is cut into windows: "rolling" (the default), "hf" or
            "llama.cpp".
        context: The tokens in a window. By default it is the most that all the models take.
        stride: The tokens between the starts of two windows. By default it is the context.
        batch_size: The most windows to run at once. By default it suits the model and device.
        device: Where to load models, such as "cuda:1". By default it is a GPU if there is one.
        dtype: The type to load them in. By default it is float32 on a CPU, and as stored on a GPU.
        trust_remote_code: Allow code that comes with a model to run.
        needs_spans: Refuse a tokenizer that could not give `ScoredDocument.spans`.
        skip_bad: Count and list the documents that cannot be scored, in place of an error.
        field: The one field of each dict to read, as a text or as a chat's messages.
        save: A folder in which to save a reference of `model` on these documents.
        progress: A function that is called with the tokens done, and an estimate of their total or
            `None`.

    Returns:
        A `TextScore`, with `perplexity`, `bits_per_byte`, each document's figures in `by_document`,
        and each candidate's in `comparisons`.

    Raises:
        ValueError: If a model, document or option is wrong. The message names the cause.
        ModuleNotFoundError: If the extra that the model needs is not installed.

    Example:
        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
        >>> from crossent.evaluate import score_text
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=24))
        >>> _ = model.lm_head.weight.data.zero_()  # Every token is now equally likely.
        >>> result = score_text(model, ["one document", "another"], tokenizer=ByT5Tokenizer())
        >>> result.tokens, round(result.perplexity)
        (19, 384)
    """
    options = Options(
        tokenizer=tokenizer,
        against=against,
        against_dtype=against_dtype,
        protocol=protocol,
        context=context,
        stride=stride,
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        needs_spans=needs_spans,
        skip_bad=skip_bad,
    ).checked(model)
    records = _records(model, text, field)
    if records is not None:
        # All are kept anyway, so a bad one can be reported before any work is done.
        given = list(records)
        for record in given:
            if isinstance(record.content, ValueError):
                skip_or_raise(record, record.content, options)
        records = checked_start(iter(given), options)
    folder = None if save is None else Path(save)
    scorer, records = start_run(model, records, options, Ranks(), progress, save=folder)
    return score_corpus(scorer, records, Ranks(), progress, keeps_documents=True)


def score_documents(
    model: Any,
    documents: Documents | None = None,
    *,
    field: str | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> Iterator[ScoredDocument | SkippedRecord]:
    """Score each of any number of documents, in memory that does not grow with that number.

    The model is loaded at once. Documents are read as the iterator is advanced, a few hundred
    ahead, so that those of similar length can be batched.

    Args:
        model: As in `score_text`.
        documents: Any iterable of documents, such as a generator or a `datasets.Dataset`.
        field, progress: As in `score_text`.
        **options: The other options of `score_text`, from `tokenizer` to `skip_bad`.

    Returns:
        An iterator with a `ScoredDocument` for each document, in their order. With `skip_bad`, a
        `SkippedRecord` stands in the place of one that cannot be scored.

    Raises:
        ValueError: If a model or option is wrong, or when the iterator reaches a bad document.
        ModuleNotFoundError: If the extra that the model needs is not installed.

    Example:
        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
        >>> from crossent.evaluate import score_documents
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=1, n_embd=24))
        >>> texts = ("word " * count for count in range(3))
        >>> scored = score_documents(model, texts, tokenizer=ByT5Tokenizer())
        >>> [document.scored_tokens for document in scored]
        [0, 5, 10]
    """
    checked = Options(**options).checked(model)
    scorer, records = start_run(
        model, _records(model, documents, field), checked, Ranks(), progress
    )

    def results() -> Iterator[ScoredDocument | SkippedRecord]:
        waiting = buffers(records, scorer.buffer_scale)
        for buffer, found in run_buffers(scorer.score, waiting, Ranks(), progress):
            for record, result in zip(buffer.records, found, strict=False):
                if isinstance(result, ValueError):
                    yield skip_or_raise(record, result, scorer.options)
                else:
                    yield result

    return results()


def _records(model: Any, given: Documents | None, field: str | None) -> Iterator[Record] | None:
    """Return the records of the `given` documents, or `None` for a reference, which has its own."""
    if is_reference(model) and given is not None:
        raise ValueError(f"{model} is a saved reference, which scores only its own documents")
    if given is None and not is_reference(model):
        raise ValueError("there is no text to score, which only a saved reference does without")
    return None if given is None else records_of(given, field)
