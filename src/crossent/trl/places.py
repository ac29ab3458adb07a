"""Where TRL's trainers reach their head. TRL has no hook there: its private names are all here."""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

import trl
from crossent.trl import check, heads

VERSIONS = SpecifierSet(">=1.17,<1.22")


class _Place(NamedTuple):
    """A `torch.autograd.Function`, under the name by which its one caller knows it."""

    module: str
    name: str
    ours: Callable[..., Any]
    trials: Callable[[], list[dict[str, Any]]]

    def current(self) -> Any:
        return getattr(import_module(self.module), self.name)

    def put(self, function: Any) -> None:
        setattr(import_module(self.module), self.name, function)


_PLACES = (
    _Place("trl.trainer.utils", "_ChunkedLogProbFunction", heads.log_probs, check.log_prob_trials),
    _Place(
        "trl.trainer.distillation_trainer",
        "ChunkedDivergenceFunction",
        heads.divergence,
        check.divergence_trials,
    ),
)


class _Replacement:
    def __init__(self, ours: Callable[..., Any], theirs: Any) -> None:
        self.ours, self.theirs = ours, theirs

    def apply(self, *args: Any) -> Any:
        # ZeRO-3 frees the head after this call, and only TRL's backward pass gathers it again.
        if any(hasattr(argument, "ds_id") for argument in args):
            warnings.warn("crossent.trl.patch has no effect under DeepSpeed ZeRO-3", stacklevel=1)
            return self.theirs.apply(*args)
        return self.ours(*args)


_originals: dict[_Place, Any] = {}


def patch() -> None:
    """Make every TRL trainer in this process, made before or after, use crossent for its head.

    Raises `RuntimeError`, and changes nothing, if this version of TRL is not supported, or if its
    own functions give other values or gradients than crossent's on a few rows.
    """
    if is_patched():
        return
    if not VERSIONS.contains(trl.__version__, prereleases=True):
        raise RuntimeError(
            f"cannot patch TRL {trl.__version__}: crossent supports trl{VERSIONS}; "
            f'run: pip install "trl{VERSIONS}"'
        )
    for place in _PLACES:
        try:
            check.compare(place.ours, place.current(), place.trials())
        except Exception as error:  # whatever a changed function raises
            raise RuntimeError(
                f"cannot patch TRL {trl.__version__}: its {place.name} differs from crossent's "
                f"replacement ({error})"
            ) from error
    for place in _PLACES:
        _originals[place] = place.current()
        place.put(_Replacement(place.ours, _originals[place]))


def unpatch() -> None:
    """Undo `patch`. If TRL is not patched, it is left as it is."""
    while _originals:
        place, original = _originals.popitem()
        place.put(original)


def is_patched() -> bool:
    return bool(_originals)
