"""What `score_text` returns."""

from dataclasses import dataclass, field

from crossent.evaluate.language_model.surprisal import ScoredDocument


@dataclass(frozen=True)
class Figures:
    """One model's. A standard error is None where there is too little text to have one."""

    model: str
    dtype: str
    nats: float
    """The surprisal of all scored tokens."""
    standard_error: float | None
    """Of the cross-entropy, which is `nats` for each scored token."""
    perplexity: float
    """For each scored token."""
    perplexity_standard_error: float | None
    bits_per_byte: float
    """For each scored byte."""
    bits_per_byte_standard_error: float | None
    accuracy: float | None
    """The share of questions whose answer has the fewest nats. None without questions."""
    accuracy_standard_error: float | None
    normalized_accuracy: float | None
    """The same for nats a character."""
    normalized_accuracy_standard_error: float | None
    by_document: list[ScoredDocument] = field(repr=False)


@dataclass(frozen=True)
class Comparison(Figures):
    """A second model on the same tokens. Divergences are KL(first, second), in nats a token."""

    kl_divergence: float
    """The mean."""
    kl_standard_error: float | None
    kl_median: float
    kl_99th_percentile: float
    kl_maximum: float
    top_token_agreement: float
    """The share of positions at which both think the same token most likely."""
    difference: float
    """Its cross-entropy less the first model's."""
    difference_standard_error: float | None
    """From the differences on the same documents, so far smaller than either model's own."""


@dataclass(frozen=True)
class TextScore(Figures):
    documents: int
    questions: int
    tokens: int
    bytes: int
    """Of the text in UTF-8."""
    characters: int
    scored_tokens: int
    """All tokens but prompts, and those that the "hf" protocol leaves as context only."""
    scored_bytes: int
    unknown_tokens: int
    """Each stands for text that the tokenizer cannot spell, whose cost is then understated."""
    dropped_bytes: int
    """Those that no token spells. They are not among `scored_bytes`."""
    truncated_prompts: int
    """Documents whose prompt lost its beginning, to fit the context."""
    split_tokens: int
    """Documents whose prompt ends inside a token. The rest of that token is not scored."""
    protocol: str
    """"loglikelihood" if no document is plain text."""
    context: int
    stride: int
    prefix_token: str | None
    device: str
    fused: bool
    """False if the model's own logits were used."""
    batched: bool
    shared_prompts: bool
    """Whether choices of several tokens were scored after one computation of their prompt."""
    against: Comparison | None
