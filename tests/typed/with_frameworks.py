"""A user's program, for mypy and pyright to check. It is not run.

Each `type: ignore` marks a mistake that both must find, as they are told to report unused ones.
"""

from typing import Any, assert_type

import jax
import torch
from numpy.typing import NDArray

import crossent
import crossent.torch


def with_pytorch(x: torch.Tensor, ids: torch.Tensor, head: torch.nn.Linear) -> None:
    assert_type(crossent.softmax(x, out=x), torch.Tensor)
    assert_type(crossent.softmax(torch.nn.Parameter(x)), torch.Tensor)
    assert_type(crossent.softmax_cross_entropy(x, [0, 1], temperature=0.7), torch.Tensor)
    assert_type(crossent.linear_cross_entropy(x, head.weight, ids, bias=head.bias), torch.Tensor)
    assert_type(crossent.token_stats(x, ids), crossent.TokenStats[torch.Tensor])
    assert_type(crossent.linear_top_k(x, head.weight, 8).log_prob, torch.Tensor)
    assert_type(crossent.sigmoid_cross_entropy_and_grad(x, x), tuple[torch.Tensor, torch.Tensor])
    assert_type(crossent.torch.cross_entropy(x, ids), torch.Tensor)
    loss, grads = crossent.linear_cross_entropy_and_grad(x, head.weight, ids)
    assert_type(loss, torch.Tensor)
    assert_type(grads.weight, torch.Tensor)
    crossent.entropy(x).astype("float32")  # type: ignore


def with_jax(x: jax.Array, ids: jax.Array) -> None:
    assert_type(crossent.softmax_kl_divergence(x, x), jax.Array)
    assert_type(crossent.log_probs_at(x, ids).log_rest, jax.Array)
    assert_type(crossent.sequence_loss_and_grad(x, ids), tuple[jax.Array, jax.Array])
    crossent.entropy(x).backward()  # type: ignore


def lists_and_numpy_follow_a_tensor(x: torch.Tensor, y: jax.Array, array: NDArray[Any]) -> None:
    assert_type(crossent.kl_divergence([0.5, 0.5], x), torch.Tensor)
    assert_type(crossent.kl_divergence(array, y), jax.Array)
    assert_type(crossent.kl_divergence(array, array), NDArray[Any])


def a_result_can_be_annotated_without_its_array_type(x: torch.Tensor) -> crossent.TokenStats:
    return crossent.token_stats(x, [0])
