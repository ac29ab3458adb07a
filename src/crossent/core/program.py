"""The one program that every back end runs on a tile."""

from collections.abc import Callable

from crossent.core.distributions import measure_distributions
from crossent.core.measures import Fills, Measures, statistics_for, statistics_for_gradient
from crossent.core.statistics import gather, spoil
from crossent.core.tile import Array, Named, Point, Task, Tile


def evaluate(tile: Tile, task: Task) -> tuple[Named, Callable[[Point], Array] | None]:
    """The task's measures, and the formula of its full-size result if it has one."""
    if "p" in tile.names:
        return {name: measure_distributions(tile, name) for name in task.measures}, None
    if task.fill == "copy":
        return {}, lambda at: at["logits"]

    differentiated = [name[2:] for name in tile.names if name[:2] == "d_"]
    needed = statistics_for((*task.measures, *statistics_for_gradient(differentiated)))
    if "peak" in tile.names:
        statistics = {name: tile.given[name] for name in needed}
    else:
        statistics = gather(tile, needed)
        if "labels" in tile.names and not task.part:
            bad = tile.given["labels"] < 0
            # NaN in a row that is only overwritten would still reach a second derivative.
            bad = bad & tile.given["counted"] if "counted" in tile.names else bad
            statistics = spoil(tile.xp, statistics, bad)
    measures = Measures(tile.xp, tile.given, statistics)

    def if_counted(value: Array) -> Array:
        return tile.xp.where(tile.given["counted"], value, 0) if "counted" in tile.names else value

    results = {name: if_counted(measures[name]) for name in task.measures}
    if task.fill is None:
        return results, None
    formula = getattr(Fills(tile, measures), task.fill)
    return results, lambda at: if_counted(formula(at))
