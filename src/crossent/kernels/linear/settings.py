"""What a call of a linear function says about its layer, beside its arrays."""

from typing import Any, Literal, NamedTuple, Self


class Shard(NamedTuple):
    """This process's classes, when a vocabulary is split over a group."""

    first_class: int
    all_classes: int
    largest: int
    """The most classes that any process has. All plan with it, and so stay in step."""
    group: str
    """The name of the process group, or "" for none."""

    @classmethod
    def whole(cls, classes: int) -> Self:
        return cls(0, classes, classes, "")


class LinearSettings(NamedTuple):
    shard: Shard
    workspace: int | None
    """Bytes, or None for the device's default."""
    product_type: Any = None
    """A narrower type in which to multiply, as under autocast."""
    may_pack: bool = False
    """Whether the logits' scale is a number for which `fused` can pack them."""
    may_overwrite: bool = True
    """Whether a gradient may overwrite its logits, which it may not in a traced graph."""
    keeps: Literal["", "logits", "packed"] = ""
    """What the forward pass of this call saves for its backward pass."""
    unrounded: bool = False
    """Whether to leave gradients in the type of their sums."""
