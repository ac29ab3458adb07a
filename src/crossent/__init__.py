"""Fast, exact softmax, entropy, cross-entropy, KL divergence and sequence loss, with gradients.

Every function takes lists, NumPy arrays, PyTorch tensors, JAX arrays or TensorFlow tensors, and
returns the same kind of array. Lists give NumPy arrays. Choose a function by what you have:

- Probabilities: `entropy`, `cross_entropy`, `kl_divergence`.
- Logits, which are a model's raw scores: `softmax`, `softmax_cross_entropy`, and for yes-or-no
  questions `sigmoid_cross_entropy`.
- Hidden states and an output layer: `linear_cross_entropy`, which never stores the logits.

`crossent.torch` and `crossent.keras` have drop-in losses, `crossent.hf` and `crossent.trl` patch
Hugging Face models and trainers, and `crossent.evaluate` scores predictions and language models.
"""

from importlib import import_module
from types import ModuleType

from crossent.binary import sigmoid_cross_entropy, sigmoid_cross_entropy_and_grad
from crossent.divergences import (
    linear_js_divergence,
    linear_kl_divergence,
    softmax_js_divergence,
    softmax_kl_divergence,
)
from crossent.kernels.cpu.threads import get_num_threads, set_num_threads
from crossent.linear import (
    linear_cross_entropy,
    linear_cross_entropy_and_grad,
    linear_cross_entropy_and_stats,
    linear_token_stats,
)
from crossent.logits import (
    log_softmax,
    logsumexp,
    softmax,
    softmax_cross_entropy,
    softmax_cross_entropy_and_grad,
    softmax_entropy,
    token_stats,
)
from crossent.picks import linear_log_probs_at, linear_top_k, log_probs_at
from crossent.probabilities import cross_entropy, entropy, information, js_divergence, kl_divergence
from crossent.results import LinearGradients, LogProbs, TokenStats, TopK
from crossent.sequence import sequence_loss, sequence_loss_and_grad

__version__ = "0.3.0"

__all__ = [
    "LinearGradients",
    "LogProbs",
    "TokenStats",
    "TopK",
    "cross_entropy",
    "entropy",
    "get_num_threads",
    "information",
    "js_divergence",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "linear_cross_entropy_and_stats",
    "linear_js_divergence",
    "linear_kl_divergence",
    "linear_log_probs_at",
    "linear_token_stats",
    "linear_top_k",
    "log_probs_at",
    "log_softmax",
    "logsumexp",
    "sequence_loss",
    "sequence_loss_and_grad",
    "set_num_threads",
    "sigmoid_cross_entropy",
    "sigmoid_cross_entropy_and_grad",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_and_grad",
    "softmax_entropy",
    "softmax_js_divergence",
    "softmax_kl_divergence",
    "token_stats",
]


def __getattr__(name: str) -> ModuleType:
    """Import an integration, and its framework, on first use."""
    if name in ("evaluate", "hf", "keras", "torch", "trl"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
