"""Runs every pass, with whichever shortcuts leave the figures as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from crossent.evaluate.language_model import trials
from crossent.evaluate.language_model.batches import Batch, as_batch, grouped
from crossent.evaluate.language_model.bundles import Bundle
from crossent.evaluate.language_model.heads import Measure, Measured
from crossent.evaluate.language_model.layout import Predictions
from crossent.evaluate.language_model.loading import Loaded
from crossent.evaluate.language_model.predictor import Predictor
from crossent.evaluate.language_model.tokens import Ids
from crossent.evaluate.progress import Progress

# A CPU is already busy with a few hundred tokens. More would only take memory.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 256, 8192


class Method(NamedTuple):
    """Where the models ran, and the shortcuts that were taken."""

    device: str
    fused: bool
    batched: bool
    shared_prompts: bool


def predict(
    loaded: list[Loaded],
    ids: Ids,
    bundles: list[Bundle],
    batch_size: int | None,
    progress: Progress,
) -> tuple[Predictions, Method]:
    longest = max((bundle.passes[-1] for bundle in bundles), key=lambda each: each.length)
    shared = [bundle for bundle in bundles if len(bundle.passes) > 1]
    single = [bundle for bundle in bundles if len(bundle.passes) == 1]
    with torch.no_grad(), _evaluating(loaded):
        models = _predictors(loaded, int(ids.max()))
        measure, fused = trials.choose_head(models, longest)
        may_combine = trials.may_combine(models, longest)
        runner = _Runner(models, measure, ids, batch_size, progress, _work(bundles))
        if not (may_combine and runner.run_together(shared)):
            single += [Bundle([each]) for bundle in shared for each in bundle.passes]
            shared = []
        if not (may_combine and runner.run_together(single)):
            runner.run(list(grouped(single, 1, 0)))
    return runner.found, Method(str(models[0].device), fused, runner.batched, bool(shared))


class _Runner:
    def __init__(
        self,
        models: list[Predictor],
        measure: Measure,
        ids: Ids,
        batch_size: int | None,
        progress: Progress,
        total: int,
    ) -> None:
        shape = (len(models), len(ids))
        self.found = Predictions(np.zeros(shape), np.zeros(shape, np.int32), np.zeros(len(ids)))
        self.batched = False
        self._measure, self._ids, self._batch_size = measure, ids, batch_size
        self._tokens = _CPU_TOKENS if models[0].device.type == "cpu" else _ACCELERATOR_TOKENS
        self._progress, self._done, self._total = progress, 0, total
        progress(0, total)

    def run_together(self, bundles: list[Bundle]) -> bool:
        """Run the bundles in batches, or keep nothing and say so if a trial finds a difference."""
        groups = list(grouped(bundles, self._batch_size, self._tokens))
        combined = [b for group in groups for b in group if len(group) > 1 or len(b.passes) > 1]
        hardest, results = trials.hardest_groups(combined) if combined else [], []
        for group in hardest:
            if (result := trials.try_group(self._measure, group, self._ids)) is None:
                return False
            results.append(result)
        for group, result in zip(hardest, results, strict=True):
            self._keep(group, *result)
        tried = {id(bundle) for group in hardest for bundle in group}
        self.run([[bundle for bundle in group if id(bundle) not in tried] for group in groups])
        return True

    def run(self, groups: list[list[Bundle]]) -> None:
        for group in filter(None, groups):
            batch = as_batch(group, self._ids)
            self._keep(group, batch, self._measure(batch))

    def _keep(self, group: list[Bundle], batch: Batch, measured: Measured) -> None:
        self.found.surprisal[:, batch.slots] = -measured.log_prob
        self.found.top[:, batch.slots] = measured.top
        self.found.divergence[batch.slots] = measured.divergence
        self.batched |= len(group) > 1
        self._done += _work(group)
        self._progress(self._done, self._total)


def _work(bundles: list[Bundle]) -> int:
    return sum(each.length for bundle in bundles for each in bundle.passes)


def _predictors(loaded: list[Loaded], largest_token: int) -> list[Predictor]:
    models = [Predictor(each) for each in loaded]
    for each, model in zip(loaded, models, strict=True):
        if largest_token >= min(model.classes, model.embeddings):
            raise ValueError(
                f"the tokenizer gave token {largest_token}, but {each.name} has only "
                f"{min(model.classes, model.embeddings)}: they do not belong together"
            )
        if model.classes != models[0].classes:
            raise ValueError(
                f"{loaded[0].name} predicts {models[0].classes} tokens and {each.name} "
                f"{model.classes}, so their distributions cannot be compared"
            )
    return models


@contextmanager
def _evaluating(loaded: list[Loaded]) -> Iterator[None]:
    """Turn dropout off, then leave each of the caller's modules in the mode that it had."""
    modes = [(module, module.training) for each in loaded for module in each.wrapped.modules()]
    for each in loaded:
        each.wrapped.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
