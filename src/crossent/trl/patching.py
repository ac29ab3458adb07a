"""Replaces the two functions through which TRL's trainers use a model's head.

TRL has no hook there, so private names of its own are replaced. All of them are in this file.
"""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

import trl
from crossent.trl import check, heads

VERSIONS = SpecifierSet(">=1.17,<1.22")


class _PatchTarget(NamedTuple):
    """A `torch.autograd.Function` of TRL, as a name in the one module that calls it."""

    module: str
    name: str
    replacement: Callable[..., Any]
    sample_inputs: Callable[[], list[dict[str, Any]]]
    """Gives the inputs on which the replacement must agree with TRL's function."""

    def get(self) -> Any:
        return getattr(import_module(self.module), self.name)

    def set(self, function: Any) -> None:
        setattr(import_module(self.module), self.name, function)


_TARGETS = (
    _PatchTarget(
        "trl.trainer.utils",
        "_ChunkedLogProbFunction",
        heads.log_probs,
        check.log_prob_inputs,
    ),
    _PatchTarget(
        "trl.trainer.distillation_trainer",
        "ChunkedDivergenceFunction",
        heads.divergence,
        check.divergence_inputs,
    ),
)


class _ReplacedFunction:
    """Takes the place of a `torch.autograd.Function`, of which TRL calls only `apply`."""

    def __init__(self, replacement: Callable[..., Any], original: Any) -> None:
        self.replacement, self.original = replacement, original

    def apply(self, *args: Any) -> Any:
        # DeepSpeed's ZeRO-3 marks its parameters with `ds_id`. It frees the head after this call,
        # and only TRL's own backward pass gathers it again.
        if any(hasattr(argument, "ds_id") for argument in args):
            warnings.warn("crossent.trl.patch has no effect under DeepSpeed ZeRO-3", stacklevel=1)
            return self.original.apply(*args)
        return self.replacement(*args)


_originals: dict[_PatchTarget, Any] = {}


def patch() -> None:
    """Make every TRL trainer in this process use crossent for its model's output layer.

    It holds for trainers that are made before or after the call, and for their reference and
    teacher models. The models need no `crossent.hf.patch`. A second call does nothing.

    Raises:
        RuntimeError: This version of TRL is not supported, or its own functions give other values
            or gradients than crossent's on a few rows. Nothing is changed.

    Example:
        >>> import crossent.trl
        >>> crossent.trl.patch()  # Then train as usual, as with `SFTTrainer(...).train()`.
        >>> crossent.trl.unpatch()
    """
    if is_patched():
        return
    if not VERSIONS.contains(trl.__version__, prereleases=True):
        raise RuntimeError(
            f"cannot patch TRL {trl.__version__}: crossent supports trl{VERSIONS}; "
            f'run: pip install "trl{VERSIONS}"'
        )
    for target in _TARGETS:
        try:
            check.compare(target.replacement, target.get(), target.sample_inputs())
        except Exception as error:  # A function that TRL has changed may raise anything.
            raise RuntimeError(
                f"cannot patch TRL {trl.__version__}: its {target.name} differs from crossent's "
                f"replacement ({error})"
            ) from error
    for target in _TARGETS:
        _originals[target] = target.get()
        target.set(_ReplacedFunction(target.replacement, _originals[target]))


def unpatch() -> None:
    """Undo `patch`, so that TRL uses its own functions again. If it is not patched, do nothing.

    Example:
        >>> import crossent.trl
        >>> crossent.trl.unpatch()
    """
    while _originals:
        target, original = _originals.popitem()
        target.set(original)


def is_patched() -> bool:
    return bool(_originals)
