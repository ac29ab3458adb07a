"""A language model's score on texts, completions, chats and choices."""

from crossent.evaluate.language_model.run import score_documents, score_text

__all__ = ["score_documents", "score_text"]
