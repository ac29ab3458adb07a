"""What is raced, and on what input."""

import math
from collections.abc import Callable, Iterator
from inspect import signature
from typing import NamedTuple

import numpy as np


class Pair(NamedTuple):
    """crossent's line and the peer's. Their parameters name fields of `Data`."""

    ours: Callable
    peer: Callable
    by: int = 1
    """How many of the first arguments a backward pass goes to."""

    def inputs(self, data: dict) -> list:
        return [data[name] for name in signature(self.peer).parameters]


class Case(NamedTuple):
    interface: str
    job: str
    shape: str
    ours: Callable[[], object]
    peer: Callable[[], object]
    tolerance: float = 1e-3
    """Of the answers, as a share of their largest value. The peers lose digits."""
    floor: float = 0.0
    """And beside that share, where a peer subtracts large numbers."""
    wait: Callable[[], object] | None = None
    """For a device that queues its work."""
    compiled: Callable[[], object] | None = None
    """The peer under its framework's compiler. The faster of the two counts."""


class Data(dict):
    """Arrays for one shape, made when they are first asked for."""

    def __init__(self, rng: np.random.Generator, rows: int, classes: int, width: int = 0) -> None:
        self.rng, self.rows, self.classes, self.width = rng, rows, classes, width
        self.label = " x ".join(f"{size:,}" for size in (rows, width, classes) if size)

    def __missing__(self, name: str) -> np.ndarray:
        return self.setdefault(name, self._make(name))

    def _make(self, name: str) -> np.ndarray:
        rng, rows, classes = self.rng, self.rows, self.classes
        batch = math.gcd(rows, 8)
        match name:
            case "x" | "other":
                return 3 * rng.standard_normal((rows, classes), np.float32)
            case "p" | "q":
                masses = rng.random((rows, classes), np.float32) + np.float32(0.01)
                return masses / masses.sum(-1, keepdims=True, dtype=np.float64).astype(np.float32)
            case "y":
                return rng.integers(classes, size=rows)
            case "ids":
                count = min(classes // 2, 16)
                return (self["y"][:, None] + np.arange(count) * (classes // count)) % classes
            case "class_weights":
                return rng.random(classes, np.float32) + np.float32(0.5)
            case "steps":
                return self["x"].reshape(batch, -1, classes)
            case "image":
                return np.ascontiguousarray(self["steps"].transpose(0, 2, 1))
            case "tokens":
                return self["y"].reshape(batch, -1)
            case "mask":
                return (rng.random(self["tokens"].shape) < 0.9).astype(np.float32)
            case "hidden" | "other_hidden":
                return rng.standard_normal((rows, self.width), np.float32)
            case "weight" | "other_weight":
                return rng.standard_normal((classes, self.width), np.float32) * self.width**-0.5
            case "first" | "second":
                return rng.standard_normal((self.width,) * 2, np.float32) * self.width**-0.5
        raise KeyError(name)


def between(rng: np.random.Generator, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw_shapes(
    rng: np.random.Generator, elements: tuple[int, int] = (8_000_000, 16_000_000)
) -> Iterator[Data]:
    """From a small batch of a classifier to a language model's, and one long row."""
    yield Data(rng, 8 * between(rng, 1, 8), between(rng, 2, 20))
    yield Data(rng, 8 * between(rng, 8, 40), between(rng, 30, 200))
    yield Data(rng, 8 * between(rng, 16, 64), between(rng, 500, 2000))
    yield Data(rng, 1, between(rng, 50_000, 260_000))
    for low, high in (2, 20), (50, 300), (1000, 8000), (30_000, 160_000):
        classes = between(rng, low, high)
        yield Data(rng, between(rng, *elements) // classes // 8 * 8, classes)
