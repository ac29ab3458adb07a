"""The passages of a prompt's completions, by lm-evaluation-harness's rules for `loglikelihood`."""

import numpy as np

from crossent.evaluate.language_model.passages import Passage, reply_window
from crossent.evaluate.language_model.tokens import Tokens, joined, shared_length, tokenize
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import Window


def causal_passages(
    vocabulary: Vocabulary, prompt: str, completions: dict[str, str], context: int
) -> list[Passage]:
    """A passage for each completion. Their keys name them in messages."""
    tokenizer, (stem, space) = vocabulary.tokenizer, _split_space(prompt)
    stem_ids = tokenize(tokenizer, stem).ids
    wholes = [tokenize(tokenizer, prompt + completion) for completion in completions.values()]
    # Where a token joins the prompt's end to a completion, all are scored from that token on, so
    # that no text is lost and all follow the same tokens.
    first = min(shared_length(stem_ids, whole.ids) for whole in wholes)
    moved = vocabulary.spell(stem_ids[first:]) + space if first < len(stem_ids) else space

    passages = []
    for (what, completion), whole in zip(completions.items(), wholes, strict=True):
        lead = vocabulary.opening if first else vocabulary.opening or [vocabulary.prefix]
        start, text = first, moved + completion
        if not prompt:
            lead = [vocabulary.prefix]
        if lead and whole.ids[:1].tolist() == lead[:1]:  # the text has its own start token
            lead, start = [], max(first, 1)
            text = text if first else text.removeprefix(vocabulary.spell(whole.ids[:1]))
        window = reply_window(len(lead) + start, len(lead) + len(whole.ids), context, what)
        passages.append(_passage(vocabulary, lead, whole, window, text))
    return passages


def encoder_decoder_passages(
    vocabulary: Vocabulary, prompt: str, completions: dict[str, str], context: int
) -> list[Passage]:
    """As `causal_passages`, with the prompt and each completion tokenized apart."""
    tokenizer, (stem, space) = vocabulary.tokenizer, _split_space(prompt)
    source = tokenize(tokenizer, stem, framed=True)
    if not prompt or not len(source.ids):
        source = Tokens(source.data, np.array([vocabulary.prefix]), np.array([0, len(source.data)]))
    first, passages = len(source.ids), []
    for what, completion in completions.items():
        whole = joined([source, tokenize(tokenizer, space + completion)])
        window = reply_window(first, len(whole.ids), context, what)
        window = window._replace(start=max(first - context, 0))  # the encoder has its own context
        passages.append(_passage(vocabulary, [], whole, window, space + completion))
    return passages


def _split_space(prompt: str) -> tuple[str, str]:
    """White space at a prompt's end is the completion's, since a token begins with its space."""
    stem = prompt.rstrip()
    return stem, prompt[len(stem) :]


def _passage(
    vocabulary: Vocabulary, lead: list[int], tokens: Tokens, window: Window, text: str
) -> Passage:
    scored = np.arange(len(tokens.ids)) >= window.first - len(lead)
    dropped = vocabulary.dropped_bytes(tokens.ids[scored], text)
    unknown = vocabulary.unknown_tokens(tokens.ids[scored], text)
    return Passage(lead, tokens, scored, [window], len(text.encode()) - dropped, dropped, unknown)
