"""The distillation loss, and a call of the student that computes it in place of the logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from crossent.divergences import linear_js_divergence, linear_kl_divergence
from crossent.evaluate.language_model.reference.head import Head
from crossent.hf.deferred import head_replaced
from crossent.hf.forward import Patch
from crossent.hf.head import NotFusable, language_model_in, through_head
from crossent.hf.loss import LossLogits
from crossent.hf.overrides import attribute_replaced
from crossent.linear import linear_cross_entropy
from crossent.picks import linear_log_probs_at

_DIVERGENCES = ("kl", "reverse_kl", "js")


class HeadInputs(NamedTuple):
    """All that is needed to make some tokens' logits, named as the `linear_*` functions name it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    logit_scale: float | None
    softcap: float | None

    def first_classes(self, count: int) -> "HeadInputs":
        if count == len(self.weight):
            return self
        bias = None if self.bias is None else self.bias[:count]
        return self._replace(weight=self.weight[:count], bias=bias)

    def keywords(self, prefix: str = "") -> dict[str, Any]:
        return {prefix + name: value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Objective:
    """The options of the distillation loss, which `Reference.loss` describes."""

    temperature: float = 1.0
    divergence: str = "kl"
    label_weight: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be above 0 and finite; got {self.temperature}")
        if self.divergence not in _DIVERGENCES:
            raise ValueError(f"divergence must be one of {_DIVERGENCES}; got {self.divergence!r}")
        if not 0 <= self.label_weight <= 1:
            raise ValueError(f"label_weight must be from 0 to 1; got {self.label_weight}")

    def total(
        self,
        teacher_head_for: Callable[[torch.device, int], Head],
        states: Tensor,
        student: HeadInputs,
        labels: Tensor,
    ) -> Tensor:
        """The sum of the scored tokens' losses.

        Args:
            teacher_head_for: Gives the teacher's head on a device, with a number of classes.
            states: The teacher's hidden states of those tokens.
            student: What the student's head is given for them.
            labels: The tokens that are predicted.
        """
        terms: list[Tensor] = []
        if self.label_weight < 1:
            device = student.hidden.device
            head = teacher_head_for(device, len(student.weight))
            teacher = HeadInputs(
                states.to(device), head.weight, head.bias, head.logit_scale, head.softcap
            )
            divergences = self._divergences(teacher, student, head.padding)
            terms.append((1 - self.label_weight) * self.temperature**2 * divergences.sum())
        if self.label_weight > 0:
            label_loss = linear_cross_entropy(targets=labels, reduction="sum", **student.keywords())
            terms.append(self.label_weight * label_loss)
        return sum(terms[1:], terms[0])

    def _divergences(self, teacher: HeadInputs, student: HeadInputs, padding: int) -> Any:
        """Each token's divergence. The last `padding` classes are the student's alone."""
        temperature = None if self.temperature == 1 else self.temperature
        if self.divergence != "reverse_kl":
            function = linear_js_divergence if self.divergence == "js" else linear_kl_divergence
            return function(
                **teacher.keywords("p_"), **student.keywords("q_"), temperature=temperature
            )
        # Over all classes this would be infinite, as the teacher gives padding probability 0.
        shared = len(student.weight) - padding
        p, q = student.first_classes(shared), teacher.first_classes(shared)
        divergences = linear_kl_divergence(
            **p.keywords("p_"), **q.keywords("q_"), temperature=temperature
        )
        if not padding:
            return divergences
        # So the student pays for its padding as it does in KL(teacher, student).
        ids = torch.arange(shared, shared + padding, device=student.hidden.device)
        ids = ids.expand(len(student.hidden), padding)
        found = linear_log_probs_at(ids=ids, temperature=temperature, **student.keywords())
        return divergences - found.log_rest


def check_student(model: Any, *, has_encoder: bool) -> None:
    """Raise `ValueError` unless the student is the same kind of model as the teacher."""
    name = type(model).__name__
    if model.config.is_encoder_decoder != has_encoder:
        kind = "an encoder-decoder" if has_encoder else "a causal"
        raise ValueError(f"the reference is of {kind} model, and {name} is not one")
    if not has_encoder and _attends_both_ways(model):
        raise ValueError(f"{name} is a masked model, which would see the tokens that it predicts")


def _attends_both_ways(model: Any) -> bool:
    masked = MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if any(base.__name__ in masked.values() for base in type(model).__mro__):
        return True
    # `AutoModelForCausalLM` gives BERT a causal head, but leaves its attention as it is.
    return model.config.model_type in masked and not getattr(model.config, "is_decoder", True)


def student_loss(
    student: nn.Module,
    inputs: dict[str, Tensor],
    labels: Tensor,
    loss_of: Callable[[HeadInputs, Tensor], Tensor],
) -> Tensor:
    """Call the student, and give `loss_of(layer, labels)` for the positions that have a label.

    That happens inside the model's call, where DDP and FSDP expect its head to be used.
    """
    model = language_model_in(student)
    own_forward = model.forward
    autocast: dict[str, Any] = {}

    def deferred(head: nn.Module, hidden: Tensor) -> LossLogits:
        # Accelerate's mixed precision ends when `own_forward` returns, before the loss is
        # computed. So its settings are recorded here, and restored for the loss.
        kind = hidden.device.type
        enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        autocast.update(device_type=kind, enabled=enabled, dtype=dtype)
        return LossLogits(head, hidden, loss=linear_cross_entropy)

    def forward(*args: Any, **kwargs: Any) -> Any:
        logits = own_forward(*args, **kwargs).logits
        if not isinstance(logits, LossLogits):
            raise NotFusable("its logits are not its head's result")
        targets = labels.to(logits.device)
        # PEFT may put a learned prompt before the tokens, so only the last positions are taken.
        hidden = logits.hidden[:, -targets.shape[1] :][targets >= 0]

        def loss_of_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            layer = HeadInputs(hidden, weight, logits.with_offset(bias), **logits.options())
            return loss_of(layer, targets[targets >= 0])

        with torch.autocast(**autocast):
            return CausalLMOutput(loss=through_head(logits.head, hidden, loss_of_head))

    if (patch := Patch.of(model)) is not None:
        patch.used = True  # Otherwise it would warn that the logits are stored.
    try:
        with attribute_replaced(model, "forward", forward), head_replaced(model, deferred):
            loss: Tensor = student(**inputs, use_cache=False, return_dict=True).loss
    except NotFusable as reason:
        raise ValueError(f"cannot distil into {type(model).__name__}: {reason}") from None
    return loss
