"""Tokenizes a document of any kind, by handing it to the rules for that kind."""

from dataclasses import dataclass

from crossent.evaluate.language_model.chats import chat_texts
from crossent.evaluate.language_model.completions import causal_texts, encoder_decoder_texts
from crossent.evaluate.language_model.documents import Chat, Completion, Document
from crossent.evaluate.language_model.texts import TokenizedDocument, plain_text
from crossent.evaluate.language_model.vocabulary import Vocabulary


@dataclass(frozen=True)
class DocumentTokenizer:
    """A tokenizer together with the options that decide a document's windows."""

    vocabulary: Vocabulary
    protocol: str
    context: int
    stride: int
    has_encoder: bool

    @property
    def windows(self) -> dict[str, str | int]:
        """The options that decide the windows, as a reference and an output store them."""
        return {"protocol": self.protocol, "context": self.context, "stride": self.stride}

    def __call__(self, document: Document, place: str) -> TokenizedDocument:
        vocabulary, context = self.vocabulary, self.context
        if self.has_encoder and isinstance(document, str | Chat):
            raise ValueError(
                "an encoder-decoder model scores a prompt's completion or choices, "
                f"but {place} is {'plain text' if isinstance(document, str) else 'a chat'}"
            )
        if isinstance(document, str):
            text = plain_text(vocabulary, document, place, self.protocol, context, self.stride)
            return TokenizedDocument(False, [text])
        if isinstance(document, Chat):
            return TokenizedDocument(True, chat_texts(vocabulary, document, context))
        texts_of = encoder_decoder_texts if self.has_encoder else causal_texts
        if isinstance(document, Completion):
            replies = {f"{place}: the completion": document.completion}
            return TokenizedDocument(True, texts_of(vocabulary, document.prompt, replies, context))
        replies = {f"{place}: choice {i}": choice for i, choice in enumerate(document.choices)}
        texts = texts_of(vocabulary, document.prompt, replies, context)
        return TokenizedDocument(True, texts, document.answer, list(map(len, document.choices)))
