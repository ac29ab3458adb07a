"""A comparison of TRL's functions with crossent's on a few rows, before one replaces the other."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ROWS, _WIDTH, _CLASSES = 4, 3, 9
_TOLERANCE = 1e-4


def compare(ours: Callable[..., Any], theirs: Any, trials: list[dict[str, Any]]) -> None:
    """Raise `ValueError` unless the parameters, results and gradients agree."""
    own = inspect.signature(ours).parameters
    _, *names = inspect.signature(theirs.forward).parameters
    if names != list(own)[: len(names)]:  # Older versions lack the last options.
        raise ValueError(f"it takes {', '.join(names)}")
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        for trial in trials:
            arguments = [trial.get(name, own[name].default) for name in names]
            found, expected = _run(ours, arguments), _run(theirs.apply, arguments)
            if found.keys() != expected.keys():
                raise ValueError(f"only one gives {min(found.keys() ^ expected.keys())}")
            for name, value in expected.items():
                alike = (found[name].shape, found[name].dtype) == (value.shape, value.dtype)
                if not (alike and torch.allclose(found[name], value, _TOLERANCE, _TOLERANCE)):
                    raise ValueError(f"in {name}")


def _run(function: Callable[..., Any], arguments: list[Any]) -> dict[str, Tensor]:
    arguments = [_fresh(argument) for argument in arguments]
    results = {f"result {i}": r for i, r in enumerate(function(*arguments)) if r is not None}
    tracked = [result for result in results.values() if result.requires_grad]
    torch.autograd.backward(tracked, [_numbers(i, *r.shape) for i, r in enumerate(tracked)])
    gradients = (getattr(argument, "grad", None) for argument in arguments)
    return results | {
        f"the gradient by argument {i}": g for i, g in enumerate(gradients) if g is not None
    }


def _fresh(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.clone().requires_grad_(argument.is_floating_point())


def _numbers(seed: int, *shape: int) -> Tensor:
    """They leave the program's own random numbers alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _ids(values: list[Any]) -> Tensor:
    return torch.tensor(values, device="cpu")


def _layer(seed: int, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}hidden": _numbers(seed, _ROWS, _WIDTH),
        f"{prefix}weight": _numbers(seed + 1, _CLASSES, _WIDTH),
        f"{prefix}bias": _numbers(seed + 2, _CLASSES),
        f"{prefix}logit_scale": 0.8 + seed / 10,
        f"{prefix}final_logit_softcapping": 3.0 + seed,
        "temperature": 0.7,
        "vocab_size": _CLASSES - 1,
    }


def log_prob_trials() -> list[dict[str, Any]]:
    trial: dict[str, Any] = _layer(0) | {"chunk_size": 4}
    logits = trial["hidden"] @ trial["weight"].T + trial["bias"]
    likeliest = int(logits[0, :-1].argmax())
    trial["targets"] = _ids([likeliest, 2, 7, 0])
    support = _ids([[likeliest, 1, 6], [2, 5, -1], [3, 7, 3], [0, -1, -1]])
    return [trial, trial | {"support_ids": support, "score_ids": support[:, 1:]}]


def divergence_trials() -> list[dict[str, Any]]:
    layers = _layer(0, "student_") | _layer(3, "teacher_")
    return [layers | {"beta": beta} for beta in (0.0, 0.3, 1.0)]
