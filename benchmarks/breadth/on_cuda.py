"""The cases of tensors and of a bfloat16 layer, at sizes that leave a GPU idle or keep it busy."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.breadth import on_layer, on_torch
from benchmarks.breadth.cases import Case, draw_shapes
from benchmarks.breadth.on_torch import Tensors

ELEMENTS = 32_000_000, 64_000_000
LAYERS = (256, 256, 1000), (1024, 768, 8000), (2048, 1024, 32_000), (4096, 2048, 100_000)


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for data in draw_shapes(rng, ELEMENTS):
        for case in on_torch.cases_on(Tensors(data, "cuda"), "CUDA"):
            yield case._replace(wait=torch.cuda.synchronize)
    for data in on_layer.draw_layers(rng, LAYERS):
        for case in on_layer.cases_on(Tensors(data, "cuda", torch.bfloat16), "CUDA layer"):
            yield case._replace(wait=torch.cuda.synchronize)
