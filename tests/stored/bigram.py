"""A language model so small that its loss can be worked out by hand, for the stored pickles.

The pickles name this module and what it defines, so none of those names may change.
"""

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

CLASSES, WIDTH = 7, 3


class Bigram(PreTrainedModel):
    """Predicts each token from the one before it."""

    def __init__(self):
        super().__init__(PretrainedConfig(vocab_size=CLASSES, hidden_size=WIDTH))
        self.loss_type = "ForCausalLM"
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.lm_head = nn.Linear(WIDTH, CLASSES)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.embedding(input_ids))
        loss = None if labels is None else self.loss_function(logits, labels, CLASSES)
        return CausalLMOutput(loss=loss, logits=logits)

    def __getstate__(self):
        """Keep all that PyTorch and crossent set, but not Transformers' attributes.

        Those change between its releases, which is no concern of these tests.
        """
        dropped = vars(Bigram()).keys() - vars(nn.Module()).keys()
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def __setstate__(self, state):
        vars(self).update(vars(Bigram()) | state)


def reversed_forward(model, input_ids, labels=None):
    """A `forward` to set on an instance, as libraries do. It mirrors the vocabulary."""
    return Bigram.forward(model, CLASSES - 1 - input_ids, labels)
