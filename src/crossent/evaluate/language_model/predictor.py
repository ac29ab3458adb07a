"""A model's predictions for a batch of windows, without all their logits at once."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from crossent.hf.deferred import DeferredLogits, logits_deferred
from crossent.hf.head import through_head
from crossent.hf.standins import body_replaced
from crossent.linear import linear_kl_divergence, linear_token_stats
from crossent.logits import softmax_kl_divergence, token_stats
from crossent.results import TokenStats

IGNORED = -100
_LOGITS_IN_A_PIECE = 1 << 23
# Bytes. With no gradients to add up, small tiles cost little time.
_CPU_WORKSPACE, _ACCELERATOR_WORKSPACE = 48 << 20, 256 << 20


class Predictor:
    """Runs a model that is in evaluation mode. Making one tries the model on a few tokens."""

    def __init__(self, name: str, model: Any) -> None:
        self.model = model
        parameters = inspect.signature(model.forward).parameters.values()
        takes_it = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
        self._options = {"return_dict": True} | ({"use_cache": False} if takes_it else {})
        self.embeddings = model.get_input_embeddings().weight.shape[0]
        # Two rows that agree in their first half.
        tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]]) % self.embeddings
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        logits = self.run(tokens).logits.float()
        self.classes = logits.shape[-1]
        tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps)
        tolerance *= logits.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
        if ((logits[0, :2] - logits[1, :2]).abs() > tolerance).any():
            raise ValueError(f"{name} is not a causal model: it sees the tokens that it predicts")
        try:
            deferred = self.defer(tokens)
            through_head(deferred.head, deferred.hidden, lambda hidden, *_: hidden)
            self.fused = deferred.shape == logits.shape
        except Exception:  # whatever a model's code raises on meeting deferred logits
            self.fused = False

    def run(self, tokens: Tensor) -> Any:
        # Padding comes after a window's tokens, where a causal model cannot see it.
        tokens = tokens.to(self.device)
        return self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **self._options)

    def defer(self, tokens: Tensor) -> DeferredLogits:
        with logits_deferred(self.model):
            logits: DeferredLogits = self.run(tokens).logits
        return logits

    def pieces(self, tokens: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The model's own logits, a few positions at a time. The layers under them run once."""
        length = tokens.shape[1]
        outputs: dict[Any, Any] = {}
        step = max(_LOGITS_IN_A_PIECE // (self.classes * len(tokens)), 1)

        def body(module: Any, *args: Any, **kwargs: Any) -> Any:
            if module not in outputs:
                outputs[module] = module(*args, **kwargs)
            whole = outputs[module]
            hidden = getattr(whole, "last_hidden_state", None)
            if hidden is None or hidden.shape[:2] != tokens.shape:
                return outputs.pop(module)
            return type(whole)(**{**whole, "last_hidden_state": hidden[:, piece]})

        logits = None
        for start in range(0, length, step):
            piece = slice(start, start + step)
            if logits is None or logits.shape[1] != length:
                with body_replaced(self.model, body):
                    logits = self.run(tokens).logits
            # A model with no body to tell from its head has given all its logits.
            yield piece, logits[:, piece] if logits.shape[1] == length else logits


def predict(
    models: list[Predictor], tokens: Tensor, targets: Tensor
) -> tuple[list[TokenStats], Tensor | None]:
    """Each model's statistics, and for two, KL(first, second): one value a counted target."""
    counted = targets != IGNORED
    if all(model.fused for model in models):
        return _predict_fused([model.defer(tokens) for model in models], targets, counted)
    stats: list[list[TokenStats]] = []
    divergences = []
    for pieces in zip(*(model.pieces(tokens) for model in models), strict=True):
        device = pieces[0][1].device
        logits = [values.to(device) for _, values in pieces]
        stats.append([token_stats(part, targets[:, pieces[0][0]].to(device)) for part in logits])
        if len(logits) == 2:
            divergences.append(softmax_kl_divergence(*logits))

    def joined(parts: Any) -> Tensor:
        return torch.cat(list(parts), dim=1).cpu()[counted]

    each = [
        TokenStats(*map(joined, zip(*parts, strict=True))) for parts in zip(*stats, strict=True)
    ]
    return each, joined(divergences) if divergences else None


def _predict_fused(
    deferred: list[DeferredLogits], targets: Tensor, counted: Tensor
) -> tuple[list[TokenStats], Tensor | None]:
    workspace = _CPU_WORKSPACE if deferred[0].hidden.is_cpu else _ACCELERATOR_WORKSPACE

    def with_layer(logits: DeferredLogits, function: Callable[..., Any]) -> Any:
        return through_head(logits.head, logits.hidden[counted.to(logits.device)], function)

    def stats_of(logits: DeferredLogits) -> TokenStats:
        def stats(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> TokenStats:
            labels = targets[counted].to(hidden.device)
            options: dict[str, Any] = logits.options() | {"workspace": workspace}
            return linear_token_stats(hidden, weight, labels, bias=bias, **options)

        return TokenStats(*(values.cpu() for values in with_layer(logits, stats)))

    each = [stats_of(logits) for logits in deferred]
    if len(deferred) == 1:
        return each, None
    p, q = deferred

    def divergence(p_hidden: Tensor, p_weight: Tensor, p_bias: Tensor | None) -> Any:
        def against(*layer: Tensor | None) -> Any:
            hidden, weight, bias = (None if x is None else x.to(p_hidden.device) for x in layer)
            options = p.options("p_") | q.options("q_") | {"workspace": workspace}
            return linear_kl_divergence(
                p_hidden, p_weight, hidden, weight, p_bias=p_bias, q_bias=bias, **options
            )

        if q.head is p.head:  # its call is already under way
            return against(q.hidden[counted.to(q.device)], p_weight, p_bias)
        return with_layer(q, against)

    return each, with_layer(p, divergence).cpu()
