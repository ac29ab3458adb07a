"""Tokenizes a prompt's completions, by lm-evaluation-harness's rules for `loglikelihood`."""

import numpy as np

from crossent.evaluate.language_model.texts import TokenizedText, reply_window
from crossent.evaluate.language_model.tokens import Tokens, joined, shared_length, tokenize
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import WindowBounds


def causal_texts(
    vocabulary: Vocabulary, prompt: str, completions: dict[str, str], context: int
) -> list[TokenizedText]:
    """Return a text for each of the `completions`, whose keys name them in messages."""
    stem, space = _split_space(prompt)
    stem_tokens, texts = tokenize(vocabulary.tokenizer, stem), []
    prompt_length = len(stem_tokens.ids)
    for what, completion in completions.items():
        whole, text = tokenize(vocabulary.tokenizer, prompt + completion), space + completion
        splits_token = shared_length(stem_tokens.ids, whole.ids) < prompt_length
        if splits_token:
            whole = _spliced(stem_tokens, whole, what)

        lead = vocabulary.opening if prompt else []
        if not lead and not prompt_length:  # The first scored token needs one before it.
            lead = [vocabulary.prefix]
        first_scored = prompt_length
        if lead and whole.ids[:1].tolist() == lead[:1]:
            # The text spells out the start token itself, which is then neither added nor scored.
            lead, first_scored = [], max(prompt_length, 1)
            if not prompt_length:
                text = text.removeprefix(vocabulary.decode(whole.ids[:1]))
        window = reply_window(len(lead) + first_scored, len(lead) + len(whole.ids), context, what)
        tokenized = _reply_text(vocabulary, lead, whole, window, text)
        texts.append(tokenized._replace(splits_token=splits_token))
    return texts


def encoder_decoder_texts(
    vocabulary: Vocabulary, prompt: str, completions: dict[str, str], context: int
) -> list[TokenizedText]:
    """Do as `causal_texts` does, but tokenize the prompt and each completion apart."""
    tokenizer, (stem, space) = vocabulary.tokenizer, _split_space(prompt)
    source = tokenize(tokenizer, stem, add_special_tokens=True)
    if not prompt or not len(source.ids):
        source = Tokens(source.data, np.array([vocabulary.prefix]), np.array([0, len(source.data)]))
    first, texts = len(source.ids), []
    for what, completion in completions.items():
        whole = joined([source, tokenize(tokenizer, space + completion)])
        window = reply_window(first, len(whole.ids), context, what)
        window = window._replace(start=max(first - context, 0))  # The encoder has its own context.
        texts.append(_reply_text(vocabulary, [], whole, window, space + completion))
    return texts


def _split_space(prompt: str) -> tuple[str, str]:
    """Split off the white space at a prompt's end, since a word's token begins with its space."""
    stem = prompt.rstrip()
    return stem, prompt[len(stem) :]


def _spliced(stem: Tokens, whole: Tokens, what: str) -> Tokens:
    """Return the prompt's tokens and then the whole text's later ones, where the two disagree."""
    count = len(stem.ids)
    if len(whole.ids) <= count:
        raise ValueError(
            f"{what} makes one token with the end of its prompt, so it has no score; "
            "end the prompt between words, and begin what follows with its space"
        )
    ids = np.concatenate([stem.ids, whole.ids[count:]])
    if stem.edges is None or whole.edges is None:
        return Tokens(whole.data, ids, None)
    edges = np.concatenate([stem.edges, whole.edges[count + 1 :]])
    return Tokens(whole.data, ids, np.maximum.accumulate(edges))


def _reply_text(
    vocabulary: Vocabulary, lead: list[int], tokens: Tokens, window: WindowBounds, text: str
) -> TokenizedText:
    """Return a text in which `window` scores the reply, whose own text is `text`."""
    scored = np.arange(len(tokens.ids)) >= window.first - len(lead)
    dropped = vocabulary.dropped_bytes(tokens.ids[scored], text)
    unknown = vocabulary.unknown_tokens(tokens.ids[scored], text)
    scored_bytes = len(text.encode()) - dropped
    return TokenizedText(lead, tokens, scored, [window], scored_bytes, dropped, unknown)
