"""What cannot be reproduced is refused, with the reason."""

import pytest
import torch
import transformers
from torch import nn
from transformers import LlamaForCausalLM
from transformers.loss import loss_utils

from crossent.hf import patch
from hf.tiny import assert_same_step, batch, tiny


def with_logits(change):
    class Changed(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None):
            logits = change(self.lm_head(self.model(input_ids, attention_mask)[0]))
            loss = self.loss_function(logits, labels, self.config.vocab_size)
            return transformers.modeling_outputs.CausalLMOutput(loss=2 * loss, logits=logits)

    return tiny(cls=Changed)


def changed(name, value):
    model = tiny()
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)
    return model


class Doubled(nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def hooked():
    model = tiny()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    return model


def by_hand(logits, labels, *_, **__):
    return -nn.functional.log_softmax(logits, -1).gather(-1, labels[..., None].clamp(0)).mean()


def soft(logits, labels, *_, **__):
    return nn.functional.cross_entropy(logits.view(-1, 97), torch.ones(labels.numel(), 97))


REFUSED = [
    (lambda: with_logits(lambda x: x.clamp(-50, 50)), "clamp"),
    (lambda: with_logits(lambda x: torch.sigmoid(x)), "sigmoid"),
    (lambda: with_logits(lambda x: x + 1), r"\+"),
    (lambda: with_logits(lambda x: x * torch.ones(97)), "not a positive constant"),
    (lambda: with_logits(lambda x: x.tanh().tanh()), "second tanh"),
    (lambda: with_logits(lambda x: x[..., :90]), "indexing"),
    (
        lambda: with_logits(lambda x: torch.zeros(x.shape)),
        "not a cross-entropy computed from its head",
    ),
    (lambda: changed("lm_head", Doubled(16, 97)), "Doubled, not a plain nn.Linear"),
    (lambda: changed("lm_head", nn.Linear(16, 100)), "100 classes"),
    (lambda: changed("lm_head.forward", lambda x: x), "forward method has been replaced"),
    (lambda: changed("loss_function", by_hand), "log_softmax"),
    (lambda: changed("loss_function", soft), "one label a row"),
    (lambda: with_logits(lambda x: x.tanh() + torch.ones(97)), "after a tanh"),
    (lambda: with_logits(lambda x: x + torch.ones(4, 97)), "one value a class"),
    (lambda: with_logits(lambda x: x[:, :, 1:]), "indexing"),
    (hooked, "hook"),
    (lambda: tiny(cls=transformers.LlamaModel), "no language-modelling head"),
    (lambda: tiny(cls=transformers.LlamaForSequenceClassification), "SequenceClassification"),
    (lambda: tiny("bamba", z_loss_coefficient=0.1, mamba_n_heads=2), "logsumexp"),
    (lambda: nn.Linear(2, 2), "expected a Transformers model"),
]


@pytest.mark.parametrize(("make", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_patch_refuses_and_changes_nothing(make, reason):
    model = make()
    before = dict(vars(model))
    with pytest.raises(ValueError, match=reason):
        patch(model)
    assert vars(model) == before


def test_a_new_architecture_needs_no_entry_in_a_list():
    def change(logits):
        return 3 * torch.tanh((logits.float() * 0.7 + torch.arange(97).cos()) / 2) / 1.5

    assert_same_step(patch(with_logits(change)), with_logits(change))


def test_a_loss_that_another_library_has_patched(monkeypatch):
    def smoothed(logits, labels, *_, **__):
        return nn.functional.cross_entropy(logits, labels, label_smoothing=0.2)

    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", smoothed)
    assert_same_step(patch(tiny()), tiny())


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_a_custom_loss_with_every_option_of_cross_entropy(reduction):
    def loss(logits, labels, *_, **__):
        function = nn.CrossEntropyLoss(
            1 + torch.arange(97) % 3.0, reduction=reduction, label_smoothing=0.1
        )
        shifted = logits[..., :-1, :][:, 1:].contiguous().view(-1, logits.size(-1))
        return function(shifted, labels[:, 2:].flatten()).square().sum()

    assert_same_step(patch(changed("loss_function", loss)), changed("loss_function", loss))


@pytest.mark.parametrize(
    ("name", "value"),
    [("lm_head", Doubled(16, 97)), ("loss_function", by_hand)],
)
def test_a_change_after_patching_is_refused_in_training(name, value):
    model = patch(tiny())
    setattr(model, name, value)
    with pytest.raises(ValueError, match=r"cannot be trained.*unpatch"):
        model(**batch())
    assert model.eval()(**batch()).logits is not None
    assert model(**batch(), skip_logits=True).logits is not None
