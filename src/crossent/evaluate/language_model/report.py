"""What `score_text` returns."""

from dataclasses import dataclass, field

from crossent.evaluate.language_model.surprisal import ScoredDocument


@dataclass(frozen=True)
class ModelInfo:
    model: str
    dtype: str
    """The type of its weights, such as "bfloat16" or "Q4_K_M"."""
    runtime: str
    """The library that ran it, with its version."""
    size_on_disk: int | None
    """Of its weights, in bytes. None for a model that was given already loaded."""


@dataclass(frozen=True)
class SkippedRecord:
    """A record that cannot be scored."""

    file: str | None
    """None for a document that was given in Python."""
    line: int
    reason: str


@dataclass(frozen=True)
class WorstToken:
    """A token at which a candidate is far from the first model."""

    file: str | None
    line: int
    position: int
    """Among its document's tokens, counted from 0."""
    context: str
    """The tokens just before it."""
    token: str
    kl_divergence: float
    first_likeliest: str
    likeliest: str
    """The candidate's."""
    first_probability: float
    """Of the true token."""
    probability: float


@dataclass(frozen=True)
class ModelMetrics(ModelInfo):
    """One model's. A standard error is None where there is too little text to have one."""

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
class TextComparison(ModelMetrics):
    """A candidate on the same tokens. Divergences are KL(first, candidate), in nats a token."""

    kl_divergence: float
    """The mean."""
    kl_standard_error: float | None
    kl_median: float
    kl_99th_percentile: float
    kl_99_9th_percentile: float
    kl_maximum: float
    top_token_agreement: float
    """The share of positions at which both think the same token most likely."""
    difference: float
    """Its cross-entropy less the first model's."""
    difference_standard_error: float | None
    """From the differences on the same documents, so far smaller than either model's own."""
    perplexity_ratio: float
    """Its perplexity over the first model's."""
    perplexity_ratio_standard_error: float | None
    probability_change: float
    """The mean of its probability for the true token, less the first model's."""
    probability_change_standard_error: float | None
    probability_change_rms: float
    flips: int
    """Questions at which it picks another choice than the first model."""
    flips_to_wrong: int
    """Those of them that the first model had right."""
    flips_to_right: int
    worst_tokens: list[WorstToken]
    """The largest divergence first."""


@dataclass(frozen=True)
class TextScore(ModelMetrics):
    documents: int
    questions: int
    replies: int
    """Completions, chats and questions."""
    greedy_replies: int
    """Those that greedy decoding would have given."""
    tokens: int
    bytes: int
    """Of the text in UTF-8."""
    characters: int
    scored_tokens: int
    """All tokens but prompts, and those that the protocol leaves as context only."""
    scored_bytes: int
    unknown_tokens: int
    """Each stands for text that the tokenizer cannot spell, whose cost is then understated."""
    dropped_bytes: int
    """Those that no token spells. They are not among `scored_bytes`."""
    truncated_prompts: int
    """Documents whose prompt lost its beginning, to fit the context."""
    split_tokens: int
    """Documents whose prompt ends inside a token. The rest of that token is not scored."""
    skipped: int
    """Records that could not be scored."""
    skipped_records: list[SkippedRecord]
    """The first 1,000 of them."""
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
    comparisons: list[TextComparison]
    """One for each candidate, in the order given."""

    @property
    def against(self) -> TextComparison | None:
        """The first of `comparisons`."""
        return self.comparisons[0] if self.comparisons else None
