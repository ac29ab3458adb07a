"""What a call of a linear function says about its layer, beside its arrays."""

from typing import Any, Literal, NamedTuple, Self


class Shard(NamedTuple):
    """This process's classes, when a vocabulary is split over a group."""

    first_class: int
    all_classes: int
    largest: int
    """The most classes that any process has. All plan with it, so that they take the same steps."""
    group: str
    """The name of the process group, or "" for none."""

    @classmethod
    def whole(cls, classes: int) -> Self:
        """The shard of a vocabulary that is not split."""
        return cls(0, classes, classes, "")


class LinearSettings(NamedTuple):
    """The caller sets the first two fields. The engine and the `Strategy` fill in the others."""

    shard: Shard
    workspace: int | None
    """The bytes for a pass's tiles, or None for the device's default."""
    product_type: Any = None
    """A narrower type in which to multiply, as under autocast."""
    may_pack: bool = False
    """Whether the logits' scale is a number at which a fused kernel can pack them in 16 bits."""
    may_overwrite: bool = True
    """Whether a gradient may overwrite its logits, which it may not in a traced graph."""
    saves: Literal["", "logits", "packed"] = ""
    """What the forward pass saves for the backward pass: nothing, the logits, or packed logits."""
    returns_float32_sums: bool = False
    """Whether to give gradients in the type of their sums, and not in their inputs' types."""
