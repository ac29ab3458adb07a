"""From documents and a model's name to its score."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from crossent.evaluate.language_model.bundles import Bundle, bundle
from crossent.evaluate.language_model.chats import chat_passages
from crossent.evaluate.language_model.completions import causal_passages, encoder_decoder_passages
from crossent.evaluate.language_model.layout import Layout, lay_out
from crossent.evaluate.language_model.passages import Passage, text_passage
from crossent.evaluate.language_model.records import (
    Chat,
    Completion,
    Document,
    Question,
    as_document,
)
from crossent.evaluate.language_model.report import TextScore
from crossent.evaluate.language_model.tokens import token_edges
from crossent.evaluate.language_model.totals import Totals
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import check_windows
from crossent.evaluate.progress import Progress, no_progress
from crossent.extras import needs_extra

if TYPE_CHECKING:
    from crossent.evaluate.language_model.loading import Loaded

_CONTEXT_IF_UNLIMITED = 2048  # as in lm-evaluation-harness
_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")

Record = Document | Mapping[str, Any]


def score_text(
    model: Any,
    text: Record | Iterable[Record],
    *,
    tokenizer: Any = None,
    against: Any = None,
    against_dtype: str | None = None,
    protocol: str = "rolling",
    context: int | None = None,
    stride: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    needs_spans: bool = False,
    progress: Progress = no_progress,
) -> TextScore:
    """Measure a language model on a document, or on several that are each scored alone.

    A document is a string, or a dict of "prompt" and "completion"; of "prompt", "choices" and
    "answer"; or of "messages". `model`, `against` and `tokenizer` are names, folders or loaded
    objects. `against_dtype` is the second model's type, and alone compares `model` with itself.
    `needs_spans` refuses at the start a tokenizer that could not give `ScoredDocument.spans`.
    """
    documents = _documents(text)
    has_text = any(isinstance(document, str) for document in documents)
    check_windows(protocol, context, stride)
    if not has_text and (protocol != "rolling" or stride is not None):
        raise ValueError(
            "--protocol and --stride are for plain text, and every record has a prompt"
        )
    _check_options(batch_size, dtype, against_dtype)
    against = _second_model(model, against, against_dtype)
    # Only now, so that a mistake is reported without the wait for PyTorch.
    with needs_extra("hf"):
        from crossent.evaluate.language_model.loading import load
        from crossent.evaluate.language_model.schedule import predict

    loaded = [load(model, tokenizer, device, dtype, trust_remote_code)]
    if against is not None:
        if tokenizer is None and getattr(against, "name_or_path", None) == "":
            tokenizer = loaded[0].tokenizer
        loaded.append(load(against, tokenizer, device, against_dtype or dtype, trust_remote_code))
        _check_comparable(*loaded)
    first, vocabulary = loaded[0], Vocabulary(loaded[0].tokenizer)
    context = _context(loaded, context)
    stride = context if stride is None else stride
    check_windows(protocol, context, stride)

    passages = [
        _passages(document, number, first, vocabulary, protocol, context, stride)
        for number, document in enumerate(documents, start=1)
    ]
    every_passage = [passage for parts in passages for passage in parts]
    for passage in every_passage:
        if needs_spans and passage.tokens.data:
            token_edges(passage.tokens)
    layout = lay_out(passages, first.decoder_start)
    bundles = _bundles(documents, layout, context)
    found, method = predict(loaded, layout.ids, bundles, batch_size, progress)

    totals = Totals(documents, passages, layout, found)
    figures = totals.figures(0, first.name, first.dtype)
    scored, lead = figures.by_document, vocabulary.lead(protocol) if has_text else []
    return TextScore(
        **vars(figures),
        **method._asdict(),
        documents=len(documents),
        questions=sum(isinstance(document, Question) for document in documents),
        tokens=sum(len(each.tokens.ids) for each in scored),
        bytes=sum(len(each.tokens.data) for each in scored),
        characters=sum(len(each.tokens.data.decode()) for each in scored),
        scored_tokens=sum(each.scored_tokens for each in scored),
        scored_bytes=sum(each.scored_bytes for each in scored),
        unknown_tokens=sum(passage.unknown_tokens for passage in every_passage),
        dropped_bytes=sum(passage.dropped_bytes for passage in every_passage),
        truncated_prompts=sum(map(_is_truncated, documents, passages)),
        split_tokens=sum(any(part.splits_token for part in parts) for parts in passages),
        protocol=protocol if has_text else "loglikelihood",
        context=context,
        stride=stride,
        prefix_token=first.tokenizer.convert_ids_to_tokens(lead[0]) if lead else None,
        against=None if against is None else totals.comparison(loaded[1].name, loaded[1].dtype),
    )


def _documents(given: Record | Iterable[Record]) -> list[Document]:
    records = [given] if isinstance(given, Document | Mapping) else given
    documents = [as_document(each, f"document {n}") for n, each in enumerate(records, start=1)]
    if not any(documents):
        raise ValueError("there is no text to score")
    return documents


def _check_options(batch_size: int | None, dtype: str | None, against_dtype: str | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1; got {batch_size}")
    for option, name in (("--dtype", dtype), ("--against-dtype", against_dtype)):
        if name is not None and name not in _DTYPES:
            raise ValueError(f"{option} must be one of {', '.join(_DTYPES)}; got {name!r}")


def _second_model(model: Any, against: Any, against_dtype: str | None) -> Any:
    if against_dtype is None:
        return against
    against = model if against is None else against
    if not isinstance(against, str | os.PathLike):
        # Casting a copy would also round what loading keeps in float32, such as RoPE's angles.
        raise ValueError("against_dtype is for loading a model, so it needs a name or a folder")
    return against


def _check_comparable(first: "Loaded", second: "Loaded") -> None:
    if first.tokenizer.get_vocab() != second.tokenizer.get_vocab():
        raise ValueError(f"{first.name} and {second.name} have different vocabularies")
    if first.decoder_start != second.decoder_start:
        raise ValueError(
            f"{first.name} and {second.name} must both be causal, "
            "or both be encoder-decoder models whose decoders start from the same token"
        )


def _context(loaded: list["Loaded"], wanted: int | None) -> int:
    limits = [(each.longest_context, each.name) for each in loaded if each.longest_context]
    if not limits:
        return wanted or _CONTEXT_IF_UNLIMITED
    longest, name = min(limits)
    if wanted is not None and wanted > longest:
        raise ValueError(f"--context is {wanted}, but {name} takes at most {longest} tokens")
    return wanted or longest


def _passages(
    document: Document,
    number: int,
    model: "Loaded",
    vocabulary: Vocabulary,
    protocol: str,
    context: int,
    stride: int,
) -> list[Passage]:
    has_encoder = model.decoder_start is not None
    place = f"document {number}" if isinstance(document, str) else document.place
    if has_encoder and isinstance(document, str | Chat):
        raise ValueError(
            f"{model.name} is an encoder-decoder model, which scores a prompt's completion or "
            f"choices, but {place} is {'plain text' if isinstance(document, str) else 'a chat'}"
        )
    if isinstance(document, str):
        return [text_passage(vocabulary, document, place, protocol, context, stride)]
    if isinstance(document, Chat):
        return chat_passages(vocabulary, document, context)
    if isinstance(document, Completion):
        replies = {f"{place}: the completion": document.completion}
    else:
        replies = {f"{place}: choice {i}": choice for i, choice in enumerate(document.choices)}
    read = encoder_decoder_passages if has_encoder else causal_passages
    return read(vocabulary, document.prompt, replies, context)


def _bundles(documents: list[Document], layout: Layout, context: int) -> list[Bundle]:
    bundles = []
    for document, passes in zip(documents, layout.passes, strict=True):
        is_question = isinstance(document, Question)
        bundles += bundle(passes, context) if is_question else [Bundle([p]) for p in passes]
    if not bundles:
        raise ValueError("--protocol hf needs two tokens, as the first is context only")
    return bundles


def _is_truncated(document: Document, passages: list[Passage]) -> bool:
    windows = (window for passage in passages for window in passage.windows)
    return not isinstance(document, str) and any(window.start for window in windows)
