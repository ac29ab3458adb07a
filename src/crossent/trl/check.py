"""Compares TRL's functions with crossent's on a few rows, before one replaces the other."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ROWS, _WIDTH, _CLASSES = 4, 3, 9
_TOLERANCE = 1e-4


def compare(replacement: Callable[..., Any], original: Any, samples: list[dict[str, Any]]) -> None:
    """Raise `ValueError` unless the two agree in their parameters, results and gradients."""
    parameters = inspect.signature(replacement).parameters
    _context, *names = inspect.signature(original.forward).parameters
    if names != list(parameters)[: len(names)]:  # Older versions of TRL lack the last options.
        raise ValueError(f"it takes {', '.join(names)}")
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        for sample in samples:
            arguments = [sample.get(name, parameters[name].default) for name in names]
            found = _results_and_gradients(replacement, arguments)
            expected = _results_and_gradients(original.apply, arguments)
            if found.keys() != expected.keys():
                raise ValueError(f"only one gives {min(found.keys() ^ expected.keys())}")
            for name, value in expected.items():
                alike = (found[name].shape, found[name].dtype) == (value.shape, value.dtype)
                if not (alike and torch.allclose(found[name], value, _TOLERANCE, _TOLERANCE)):
                    raise ValueError(f"they disagree on {name}")


def _results_and_gradients(function: Callable[..., Any], arguments: list[Any]) -> dict[str, Tensor]:
    """Run both passes. The keys are phrases for an error's message."""
    arguments = [_leaf_copy(argument) for argument in arguments]
    found = {
        f"result {position}": result
        for position, result in enumerate(function(*arguments))
        if result is not None
    }
    differentiable = [result for result in found.values() if result.requires_grad]
    upstream = [_random(seed, *result.shape) for seed, result in enumerate(differentiable)]
    torch.autograd.backward(differentiable, upstream)
    for position, argument in enumerate(arguments):
        if getattr(argument, "grad", None) is not None:
            found[f"the gradient with respect to argument {position}"] = argument.grad
    return found


def _leaf_copy(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.clone().requires_grad_(argument.is_floating_point())


def _random(seed: int, *shape: int) -> Tensor:
    """Draw from a generator of its own, so that the program's random numbers stay the same."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _ids(values: list[Any]) -> Tensor:
    return torch.tensor(values, device="cpu")


def _layer_inputs(seed: int, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}hidden": _random(seed, _ROWS, _WIDTH),
        f"{prefix}weight": _random(seed + 1, _CLASSES, _WIDTH),
        f"{prefix}bias": _random(seed + 2, _CLASSES),
        f"{prefix}logit_scale": 0.8 + seed / 10,
        f"{prefix}final_logit_softcapping": 3.0 + seed,
        "temperature": 0.7,
        "vocab_size": _CLASSES - 1,
    }


def log_prob_inputs() -> list[dict[str, Any]]:
    """Inputs without and with lists of ids. One target is its row's most probable class."""
    sample: dict[str, Any] = _layer_inputs(0) | {"chunk_size": 4}
    logits = sample["hidden"] @ sample["weight"].T + sample["bias"]
    likeliest = int(logits[0, :-1].argmax())
    sample["targets"] = _ids([likeliest, 2, 7, 0])
    support = _ids([[likeliest, 1, 6], [2, 5, -1], [3, 7, 3], [0, -1, -1]])
    return [sample, sample | {"support_ids": support, "score_ids": support[:, 1:]}]


def divergence_inputs() -> list[dict[str, Any]]:
    """Inputs for the forward KL, Jensen-Shannon and reverse KL divergences."""
    layers = _layer_inputs(0, "student_") | _layer_inputs(3, "teacher_")
    return [layers | {"beta": beta} for beta in (0.0, 0.3, 1.0)]
