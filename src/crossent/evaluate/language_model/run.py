"""From texts and a model's name to its score."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from crossent.evaluate.language_model.batches import run_windows
from crossent.evaluate.language_model.loading import Loaded, load
from crossent.evaluate.language_model.predictor import Predictor
from crossent.evaluate.language_model.report import TextScore, compare, totals
from crossent.evaluate.language_model.surprisal import ScoredDocument, token_edges
from crossent.evaluate.language_model.tokens import Tokens, prefix_token, tokenize
from crossent.evaluate.language_model.windows import Window, check_windows, cut
from crossent.evaluate.progress import Progress, no_progress

_CONTEXT_IF_UNLIMITED = 2048  # as in lm-evaluation-harness


def score_text(
    model: Any,
    text: str | Iterable[str],
    *,
    tokenizer: Any = None,
    against: Any = None,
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
    """Measure a causal language model on a text, or on documents that are each scored alone.

    `model`, `against` and `tokenizer` are names, folders or loaded objects. `needs_spans` refuses
    at the start a tokenizer that could not give `ScoredDocument.spans` at the end.
    """
    texts = _checked([text] if isinstance(text, str) else list(text))
    check_windows(protocol, context, stride)
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1; got {batch_size}")
    loaded = [load(model, tokenizer, device, dtype, trust_remote_code)]
    if against is not None:
        if tokenizer is None and getattr(against, "name_or_path", None) == "":
            tokenizer = loaded[0].tokenizer
        loaded.append(load(against, tokenizer, device, dtype, trust_remote_code))
        if loaded[0].tokenizer.get_vocab() != loaded[1].tokenizer.get_vocab():
            raise ValueError(f"{loaded[0].name} and {loaded[1].name} have different vocabularies")
    tokenizer = loaded[0].tokenizer
    context = _context(loaded, context)
    stride = context if stride is None else stride
    check_windows(protocol, context, stride)

    documents = [tokenize(tokenizer, text) for text in texts]
    _check_tokens(documents, needs_edges=needs_spans or protocol == "hf")
    prefix = prefix_token(tokenizer, protocol)
    ids, places, windows = _lay_out(documents, prefix, protocol, context, stride)
    with torch.no_grad(), _evaluating(loaded):
        models = _predictors(loaded, int(ids.max()))
        found = run_windows(models, ids, windows, batch_size, progress)

    by_document = [
        ScoredDocument(tokens, found.surprisal[0, place], found.scored[place])
        for tokens, place in zip(documents, places, strict=True)
    ]
    scored_bytes = sum(document.scored_bytes() for document in by_document)
    nats, perplexity, bits_per_byte = totals(found, 0, scored_bytes)
    return TextScore(
        model=loaded[0].name,
        documents=len(documents),
        tokens=sum(len(tokens.ids) for tokens in documents),
        bytes=sum(len(tokens.data) for tokens in documents),
        characters=sum(map(len, texts)),
        scored_tokens=int(found.scored.sum()),
        scored_bytes=scored_bytes,
        unknown_tokens=sum(int(np.sum(each.ids == tokenizer.unk_token_id)) for each in documents),
        nats=nats,
        perplexity=perplexity,
        bits_per_byte=bits_per_byte,
        protocol=protocol,
        context=context,
        stride=stride,
        prefix_token=None if prefix is None else tokenizer.convert_ids_to_tokens(prefix),
        device=str(models[0].device),
        dtype=str(loaded[0].model.dtype).removeprefix("torch."),
        fused=all(each.fused for each in models),
        against=None if against is None else compare(loaded[1].name, found, scored_bytes),
        by_document=by_document,
    )


def _checked(texts: list[str]) -> list[str]:
    for number, text in enumerate(texts, start=1):
        if not isinstance(text, str):
            raise ValueError(f"document {number} is a {type(text).__name__}, not a string")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"document {number} holds half of a surrogate pair, {text[error.start]!r}"
            ) from None
    if not any(texts):
        raise ValueError("there is no text to score")
    return texts


def _context(loaded: list[Loaded], wanted: int | None) -> int:
    limits = [(each.longest_context, each.name) for each in loaded if each.longest_context]
    if not limits:
        return wanted or _CONTEXT_IF_UNLIMITED
    longest, name = min(limits)
    if wanted is not None and wanted > longest:
        raise ValueError(f"--context is {wanted}, but {name} takes at most {longest} tokens")
    return wanted or longest


def _check_tokens(documents: list[Tokens], *, needs_edges: bool) -> None:
    for number, tokens in enumerate(documents, start=1):
        if tokens.data and not len(tokens.ids):
            raise ValueError(f"the tokenizer drops all of document {number}, so it has no score")
        if tokens.data and needs_edges:
            token_edges(tokens)


def _lay_out(
    documents: list[Tokens], prefix: int | None, protocol: str, context: int, stride: int
) -> tuple[Any, list[slice], list[Window]]:
    """All documents end to end, each after its prefix; where their tokens lie; their windows."""
    lead = np.array([] if prefix is None else [prefix], np.int64)
    places, windows, offset = [], [], 0
    for tokens in documents:
        count = len(lead) + len(tokens.ids)
        places.append(slice(offset + len(lead), offset + count))
        for start, first, stop in cut(count, protocol, context, stride):
            windows.append(Window(offset + start, offset + first, offset + stop))
        offset += count
    if not windows:
        raise ValueError("--protocol hf needs two tokens, as the first is context only")
    ids = np.concatenate([part for tokens in documents for part in (lead, tokens.ids)])
    return ids, places, windows


def _predictors(loaded: list[Loaded], largest_token: int) -> list[Predictor]:
    models = [Predictor(each.name, each.model) for each in loaded]
    for each, model in zip(loaded, models, strict=True):
        if largest_token >= min(model.classes, model.embeddings):
            raise ValueError(
                f"the tokenizer gave token {largest_token}, but {each.name} has only "
                f"{min(model.classes, model.embeddings)}: they do not belong together"
            )
        if model.classes != models[0].classes:
            raise ValueError(
                f"{loaded[0].name} predicts {models[0].classes} tokens and {each.name} "
                f"{model.classes}, so their distributions cannot be compared"
            )
    return models


@contextmanager
def _evaluating(loaded: list[Loaded]) -> Iterator[None]:
    """Turn dropout off, then leave each of the caller's modules in the mode that it had."""
    modes = [(module, module.training) for each in loaded for module in each.model.modules()]
    for each in loaded:
        each.model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
