"""Shortcuts tried on the real input. Each is taken only if it gives the plain path's figures."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from crossent.evaluate.language_model import heads
from crossent.evaluate.language_model.batches import Batch, as_batch
from crossent.evaluate.language_model.bundles import Bundle
from crossent.evaluate.language_model.heads import Measure, Measured
from crossent.evaluate.language_model.layout import Pass
from crossent.evaluate.language_model.predictor import Predictor
from crossent.evaluate.language_model.tokens import Ids

# A head treats each position alone, so a few show what it does.
_HEAD_TOKENS = 10
# Relative to a logit. The same sums in another order stay well within it.
_ROUNDING = 64 * float(np.finfo(np.float32).eps)
# A row that is shorter shows too little of how positions are treated.
_TELLING_WIDTH = 4


def choose_head(models: list[Predictor], longest: Pass) -> tuple[Measure, bool]:
    """The quickest way to the figures of the models' own logits, and whether it is fused."""
    tokens = longest.inputs[:_HEAD_TOKENS]
    columns = np.arange(len(tokens))
    sample = Pass(longest.source[-_HEAD_TOKENS:], tokens, columns, np.roll(columns, -1))
    batch = as_batch([Bundle([sample])], tokens)
    own = {model: heads.from_logits([(model, heads.whole_logits)], batch) for model in models}

    def fuses(model: Predictor) -> bool:
        # A head in 16 bits rounds its logits, and the fused layer would not.
        if model.rounds_coarsely:
            return False
        return _agree(_attempt(partial(heads.fused, [model], batch)), own[model])

    def splits(model: Predictor) -> bool:
        head = model.model.get_output_embeddings()
        if head is None or model.reads_whole_input(head):
            return False
        source, half = [(model, heads.logits_in_pieces)], (len(tokens) + 1) // 2
        found = _attempt(partial(heads.from_logits, source, batch, half))
        return _agree(found, own[model], max(_ROUNDING, model.rounding))

    if all(map(fuses, models)):
        return partial(heads.fused, models), True
    sources = [(m, heads.logits_in_pieces if splits(m) else heads.whole_logits) for m in models]
    return partial(heads.from_logits, sources), False


def may_combine(models: list[Predictor], longest: Pass) -> bool:
    """Whether passes may share a call, as far as is known without a trial."""
    return not any(
        model.rounds_coarsely
        or model.reads_whole_input(model.model)
        or model.changes_with_length(longest.length)
        for model in models
    )


def hardest_groups(bundles: list[Bundle]) -> list[list[Bundle]]:
    """Those most likely to show a difference.

    They are the longest pass beside the shortest, which is then padded the most; the widest
    bundle; and the one whose last branch follows the most tokens that it must not see.
    """
    by_length = sorted(bundles, key=lambda bundle: bundle.passes[-1].length)
    longest = by_length.pop()
    shortest = ([b for b in by_length if b.width >= _TELLING_WIDTH] or by_length)[:1]
    groups = [[longest, *shortest]]
    for size in (attrgetter("width"), attrgetter("other_branches")):
        largest = max(bundles, key=size)
        if size(largest) > max(size(bundle) for group in groups for bundle in group):
            groups.append([largest])
    return groups


def try_group(measure: Measure, group: list[Bundle], ids: Ids) -> tuple[Batch, Measured] | None:
    """The group's figures, if they are those of each bundle's longest pass when it runs alone."""
    batch = as_batch(group, ids)
    if (found := _attempt(partial(measure, batch))) is None:
        return None
    for bundle in group:
        alone = bundle.passes[-1]
        part = Measured(*(values[..., np.isin(batch.slots, alone.slots)] for values in found))
        if not _agree(part, measure(as_batch([Bundle([alone])], ids))):
            return None
    return batch, found


def _attempt(shortcut: Callable[[], Measured]) -> Measured | None:
    try:
        return shortcut()
    except Exception:  # whatever a model's code raises on meeting what it was not written for
        return None


def _agree(found: Measured | None, own: Measured, rounding: float = _ROUNDING) -> bool:
    if found is None or found.log_prob.shape != own.log_prob.shape:
        return False
    size: Any = np.abs(own.logsumexp) + np.abs(own.log_prob) + 1
    tolerance = rounding * np.where(np.isfinite(size), size, 1)
    return all(
        np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True).all()
        for one, other in [(found.log_prob, own.log_prob), (found.entropy, own.entropy)]
    )
