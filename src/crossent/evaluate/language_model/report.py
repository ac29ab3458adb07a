"""The result types of `score_text`. Amounts of information are in nats, except bits per byte."""

from dataclasses import dataclass, field

from crossent.evaluate.language_model.surprisal import ScoredDocument


@dataclass(frozen=True)
class ModelInfo:
    """Which model was run, and how.

    Attributes:
        model: Its name or path.
        dtype: The type of its weights, such as "bfloat16" or "Q4_K_M".
        runtime: The library that ran it, with its version.
        size_on_disk: The bytes of its weights, or `None` if it was given already loaded.
    """

    model: str
    dtype: str
    runtime: str
    size_on_disk: int | None


@dataclass(frozen=True)
class SkippedRecord:
    """A record that could not be scored.

    Attributes:
        file: Its file, or `None` for a document that was given in Python.
        line: Its line, row or place in the input, counted from 1.
        reason: The message of the error that it would have raised.
    """

    file: str | None
    line: int
    reason: str


@dataclass(frozen=True)
class WorstToken:
    """A token at which a candidate is far from the first model.

    Attributes:
        file, line: Where its document is, as in `SkippedRecord`.
        position: Its index among the document's tokens.
        context: The text just before it.
        token: Its own text.
        kl_divergence: KL(first model, candidate) there.
        first_likeliest, likeliest: The token that the first model and the candidate each expected.
        first_probability, probability: The probability that each of them gave to the true token.
    """

    file: str | None
    line: int
    position: int
    context: str
    token: str
    kl_divergence: float
    first_likeliest: str
    likeliest: str
    first_probability: float
    probability: float


@dataclass(frozen=True)
class ModelMetrics(ModelInfo):
    """One model's figures. A standard error is `None` if there is too little text to have one.

    Attributes:
        model, dtype, runtime, size_on_disk: As in `ModelInfo`.
        nats: The total surprisal of the scored tokens.
        standard_error: That of the cross-entropy, which is the mean nats of a scored token.
        perplexity: The exponential of the cross-entropy. It depends on the tokenizer.
        bits_per_byte: The mean bits of a scored byte, which can be compared across tokenizers.
        accuracy: The share of questions whose answer has the fewest nats, or `None` without any.
        normalized_accuracy: The same for the fewest nats per character.
        perplexity_standard_error, bits_per_byte_standard_error: The errors of those two figures.
        accuracy_standard_error, normalized_accuracy_standard_error: The errors of those two.
        by_document: A `ScoredDocument` for each document.
    """

    nats: float
    standard_error: float | None
    perplexity: float
    perplexity_standard_error: float | None
    bits_per_byte: float
    bits_per_byte_standard_error: float | None
    accuracy: float | None
    accuracy_standard_error: float | None
    normalized_accuracy: float | None
    normalized_accuracy_standard_error: float | None
    by_document: list[ScoredDocument] = field(repr=False)


@dataclass(frozen=True)
class TextComparison(ModelMetrics):
    """A candidate's figures on the first model's tokens, and how far it is from that model.

    It also has the attributes of `ModelMetrics`, which are the candidate's own.

    Attributes:
        kl_divergence: The mean of KL(first model, candidate) over the scored tokens.
        kl_standard_error: The standard error of that mean.
        kl_median, kl_99th_percentile, kl_99_9th_percentile, kl_maximum: Quantiles over the tokens.
        top_token_agreement: The share of positions at which both think the same token most likely.
        difference: Its cross-entropy minus the first model's.
        difference_standard_error: The error of that, from the differences on the same documents. It
            is usually far smaller than either model's own.
        perplexity_ratio: Its perplexity divided by the first model's.
        probability_change: The mean of its probability for the true token minus the first model's.
        perplexity_ratio_standard_error, probability_change_standard_error: The errors of those two.
        probability_change_rms: The root mean square of that change.
        flips: The number of questions at which it picks another choice than the first model.
        flips_to_wrong: How many of those the first model had right.
        flips_to_right: How many of those it has right itself.
        worst_tokens: The ten tokens with the largest divergence, the largest first.
    """

    kl_divergence: float
    kl_standard_error: float | None
    kl_median: float
    kl_99th_percentile: float
    kl_99_9th_percentile: float
    kl_maximum: float
    top_token_agreement: float
    difference: float
    difference_standard_error: float | None
    perplexity_ratio: float
    perplexity_ratio_standard_error: float | None
    probability_change: float
    probability_change_standard_error: float | None
    probability_change_rms: float
    flips: int
    flips_to_wrong: int
    flips_to_right: int
    worst_tokens: list[WorstToken]


@dataclass(frozen=True)
class TextScore(ModelMetrics):
    """A language model's score on some documents, and how it was measured.

    A standard error is `None` if there is too little text to have one.

    Attributes:
        model, dtype, runtime, size_on_disk: The model's name, the type of its weights, the library
            that ran it, and its bytes.
        nats: The total surprisal of the scored tokens.
        standard_error: That of the cross-entropy, which is `nats / scored_tokens`.
        perplexity: The exponential of the cross-entropy. It depends on the tokenizer.
        bits_per_byte: The mean bits of a scored byte, which can be compared across tokenizers.
        accuracy: The share of questions whose answer has the fewest nats, or `None` without any.
        normalized_accuracy: The same for the fewest nats per character.
        perplexity_standard_error, bits_per_byte_standard_error: The errors of those two figures.
        accuracy_standard_error, normalized_accuracy_standard_error: The errors of those two.
        by_document: A `ScoredDocument` for each document.
        documents: The number of documents that were scored.
        questions: How many of them are multiple-choice questions.
        replies: How many of them have a prompt: completions, chats and questions.
        greedy_replies: How many of those replies greedy decoding would have given.
        tokens, bytes, characters: The size of all the text. Bytes are those of UTF-8.
        scored_tokens, scored_bytes: The size without prompts, and without what the protocol uses
            only as context.
        unknown_tokens: The number of unknown tokens, each of which understates its text's cost.
        dropped_bytes: The bytes that no token spells. They are not among `scored_bytes`.
        truncated_prompts: The number of documents whose prompt was cut to fit the context.
        split_tokens: The number of documents whose prompt ends inside a token. The rest of that
            token is not scored.
        skipped: The number of records that could not be scored.
        skipped_records: The first 1,000 of them.
        protocol: How plain text was cut into windows, or "loglikelihood" if there was none.
        context, stride: The tokens in a window, and between the starts of two.
        prefix_token: The token that was put before each plain text, if any.
        device: Where the model ran.
        fused: Whether the head was fused with the loss. If not, the model's own logits were used.
        batched: Whether several windows were run in one call.
        shared_prompts: Whether a question's prompt was computed once for several choices.
        comparisons: A `TextComparison` for each candidate, in the order given.
    """

    documents: int
    questions: int
    replies: int
    greedy_replies: int
    tokens: int
    bytes: int
    characters: int
    scored_tokens: int
    scored_bytes: int
    unknown_tokens: int
    dropped_bytes: int
    truncated_prompts: int
    split_tokens: int
    skipped: int
    skipped_records: list[SkippedRecord]
    protocol: str
    context: int
    stride: int
    prefix_token: str | None
    device: str
    fused: bool
    batched: bool
    shared_prompts: bool
    comparisons: list[TextComparison]

    @property
    def against(self) -> TextComparison | None:
        """The first of `comparisons`, or `None`."""
        return self.comparisons[0] if self.comparisons else None
