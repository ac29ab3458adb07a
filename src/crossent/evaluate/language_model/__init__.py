"""A Hugging Face causal language model's perplexity and bits per byte on a text."""

from typing import Any

from crossent.extras import needs_extra


def __getattr__(name: str) -> Any:
    """Import PyTorch on first use, so that a mistake in a file is reported without that wait."""
    if name != "score_text":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("hf"):
        from crossent.evaluate.language_model.run import score_text
    return score_text
