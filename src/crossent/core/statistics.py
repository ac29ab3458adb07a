"""Row statistics: the sums from which every measure of a row of logits follows.

With z the transformed logits, gap = z - max(z), e = exp(gap) and w the class weights:

    peak          the largest logit, before the transform
    rest          sum(e) - 1. The peak's own 1 is never added, so a tiny rest keeps its digits
    moment        sum(e * gap)
    peak_index    the first class that holds the peak
    target        the logit at the label
    soft_mass     sum(w * t) for soft targets t;   soft_gap     sum(w * t * gap)
    spread_mass   sum(w) over unmasked classes;    spread_gap   sum(w * gap) over them
    unmasked      their count
    q_peak, q_rest   as above, for a second row of logits
    cross         sum(e * (gap - q_gap))

`merge` joins the statistics of two parts of a row, whether those are blocks in a kernel, tiles of
a matrix product or shards of a vocabulary.
"""

import math
from collections.abc import Collection, Mapping
from functools import partial

from crossent.core.tile import Array, Block, Named, Namespace, Point, Tile
from crossent.core.transform import Centre, Transform, times


def gather(tile: Tile, wanted: Collection[str]) -> Named:
    """The `wanted` statistics of each row."""
    xp = tile.xp
    found = tile.fold(partial(_summarise, tile, wanted), partial(merge, xp, tile.given))
    if "target" in wanted:
        found["target"] = tile.pick("logits", tile.given["labels"])
    return {
        name: found[name] if name == "peak_index" else xp.astype(found[name], tile.dtype)
        for name in wanted
    }


def spoil(xp: Namespace, statistics: Named, rows: Array) -> Named:
    """Make every measure and gradient of some rows NaN."""
    return statistics | {"rest": xp.where(rows, math.nan, statistics["rest"])}


def class_weighted(tile: Tile, at: Point, value: Array) -> Array:
    return value * at["class_weights"] if "class_weights" in tile.names else value


def _summarise(tile: Tile, wanted: Collection[str], block: Block) -> Named:
    xp = tile.xp
    sides = ("", "q_") if "cross" in wanted else ("",)
    found = {side + "peak": block.max(side + "logits") for side in sides}
    centres = {side: Centre(tile, side, found[side + "peak"]) for side in sides}

    def terms(at: Point) -> Named:
        term: Named = {}
        exps = {side: centres[side].exp(at[side + "logits"]) for side in sides}
        for side in sides:
            at_peak = at[side + "logits"] == found[side + "peak"]
            term[side + "rest"] = xp.where(at_peak, 0.0, exps[side])
            term[side + "ties"] = tile.tally(at_peak, exps[side])
        gap = centres[""].gap(at["logits"])
        unmasked = at["logits"] != -math.inf
        if "moment" in wanted:
            term["moment"] = exps[""] * centres[""].finite(gap)
        if "soft_gap" in wanted:
            term["soft_mass"] = class_weighted(tile, at, at["targets"])
            term["soft_gap"] = times(xp, term["soft_mass"], gap)
        if "spread_gap" in wanted:
            term["unmasked"] = unmasked
            term["spread_mass"] = class_weighted(tile, at, xp.astype(unmasked, tile.dtype))
            term["spread_gap"] = times(xp, term["spread_mass"], gap)
        if "cross" in wanted:
            ratio = gap - centres["q_"].gap(at["q_logits"])
            # A class that only q rules out costs inf, even if its probability underflows.
            impossible = unmasked & (at["q_logits"] == -math.inf)
            cross = times(xp, exps[""] * (1.0 / centres[""].lift), ratio)
            term["cross"] = xp.where(impossible, math.inf, cross)
        return term

    sums = block.sum(terms)
    unlift = {side: xp.astype(1.0 / centres[side].lift, tile.wide) for side in sides}
    for side in sides:
        others = sums[side + "rest"] * unlift[side]
        sums[side + "rest"] = others + (sums.pop(side + "ties") - 1.0)
    if "moment" in wanted:
        sums["moment"] = sums["moment"] * unlift[""]
    if "peak_index" in wanted:
        found["peak_index"] = block.first(lambda at: at["logits"] == found["peak"])
    return found | sums


def merge(xp: Namespace, given: Mapping[str, Array], early: Named, late: Named) -> Named:
    """The statistics of two parts together. `given` holds the transforms."""
    late_leads, leader, trailer, drop = _rank(xp, given, "", early, late)
    shrink = xp.exp(drop)
    trailing_sum = 1.0 + trailer["rest"]
    merged = {"peak": leader["peak"], "rest": leader["rest"] + trailing_sum * shrink}
    if "moment" in early:
        moved = trailer["moment"] + trailing_sum * drop
        merged["moment"] = leader["moment"] + times(xp, shrink, moved)
    if "peak_index" in early:
        # A GPU's parts interleave, so of two equal peaks either may come first.
        tied = (early["peak"] == late["peak"]) & (trailer["peak_index"] < leader["peak_index"])
        merged["peak_index"] = xp.where(tied, trailer["peak_index"], leader["peak_index"])
    if "target" in early:
        merged["target"] = xp.maximum(early["target"], late["target"])
    if "unmasked" in early:
        merged["unmasked"] = early["unmasked"] + late["unmasked"]
    for mass, gap in (("soft_mass", "soft_gap"), ("spread_mass", "spread_gap")):
        if gap in early:
            merged[mass] = early[mass] + late[mass]
            merged[gap] = early[gap] + late[gap] + times(xp, trailer[mass], drop)
    if "cross" in early:
        q_late_leads, q_leader, q_trailer, q_drop = _rank(xp, given, "q_", early, late)
        merged["q_peak"] = q_leader["q_peak"]
        merged["q_rest"] = q_leader["q_rest"] + (1.0 + q_trailer["q_rest"]) * xp.exp(q_drop)
        agree = late_leads == q_late_leads
        leading = leader["cross"] - (1.0 + leader["rest"]) * xp.where(agree, 0.0, q_drop)
        moved = trailer["cross"] + trailing_sum * (drop - xp.where(agree, q_drop, 0.0))
        cross = xp.where(leader["peak"] == -math.inf, 0.0, leading + times(xp, shrink, moved))
        merged["cross"] = xp.where(trailer["cross"] == math.inf, math.inf, cross)
    return merged


def _rank(
    xp: Namespace, given: Mapping[str, Array], side: str, early: Named, late: Named
) -> tuple[Array, Named, Named, Array]:
    """Whether the late part has the peak; the part that has; the other; and how far it trails."""
    peak, wide = side + "peak", early["rest"].dtype
    late_leads = late[peak] > early[peak]
    leader = {name: xp.where(late_leads, late[name], early[name]) for name in early}
    trailer = {name: xp.where(late_leads, early[name], late[name]) for name in early}
    transform = Transform.of(given, side)
    high, low = (xp.astype(transform.squash(xp, part[peak]), wide) for part in (leader, trailer))
    # Equal infinite peaks are level, not NaN apart.
    drop = xp.where(low == high, 0.0, transform.stretch(low - high))
    return late_leads, leader, trailer, drop
