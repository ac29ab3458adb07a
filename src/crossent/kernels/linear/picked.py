"""The chosen classes of a layer's rows, taken out of each tile as it is made."""

import math

from crossent.formulas.operands import Array, Operand, Values
from crossent.formulas.picks import IDS, PICKED, TOP_IDS
from crossent.kernels import picks
from crossent.kernels.linear.device import Peers
from crossent.kernels.linear.rows import CountedRows
from crossent.kernels.stages import Results


class PickedClasses:
    """The chosen logits of one call, or its top k, gathered from its tiles."""

    def __init__(self, rows: CountedRows, wanted: tuple[Operand, ...], known: Values) -> None:
        self.rows, self.arrays = rows, rows.device.arrays
        self.wanted = tuple(result for result in wanted if result.kind is IDS.kind)
        self.ids = rows.kept(known[IDS])
        self.upstream = rows.kept(known[PICKED.gradient]) if PICKED.gradient in known else None
        self.types = {result: self.arrays.result_type(result, known) for result in self.wanted}
        self.count = known[IDS].shape[-1]
        self.found = dict[tuple[int, int], Results]()

    def take(self, logits: Array, rows: slice, first: int) -> None:
        """Take the chosen logits out of a tile that starts at class `first`, and mask them."""
        arrays, xp = self.arrays, self.arrays.xp
        if TOP_IDS in self.wanted:
            found = picks.largest(arrays, logits, self.count)
            found[TOP_IDS] += first
        else:
            inside, index = picks.within_tile(arrays, logits, self.ids[rows] - first)
            found = {PICKED: xp.where(inside, arrays.pick(logits, index), -math.inf)}
            self._add(logits, inside, index, xp.full_like(found[PICKED], -math.inf))
        if self.wanted:
            earlier = self.found.get(key := (rows.start, rows.stop))
            self.found[key] = picks.merge(arrays, earlier, found, self.count) if earlier else found

    def add_gradient(self, gradient: Array, rows: slice, first: int) -> None:
        """Add the upstream gradient of the chosen logits to that of a tile."""
        if self.upstream is not None:
            inside, index = picks.within_tile(self.arrays, gradient, self.ids[rows] - first)
            self._add(gradient, inside, index, self.upstream[rows])

    def _add(self, tile: Array, inside: Array, index: Array, values: Array) -> None:
        values = self.arrays.xp.astype(self.arrays.xp.where(inside, values, 0.0), tile.dtype)
        self.arrays.add_at(tile, index, values, in_place=True)

    def results(self, peers: Peers | None) -> Results:
        """Join what all the tiles, and all the processes, have found."""
        whole: Results = {}
        for result, dtype in self.types.items():
            whole[result] = self.rows.device.empty((self.rows.count, self.count), dtype)
            # One process of a group may have fewer classes than are asked for.
            whole[result][...] = -1 if result is TOP_IDS else -math.inf
            for (start, stop), found in self.found.items():
                whole[result][start:stop, : found[result].shape[-1]] = found[result]
        if peers is not None and whole:
            whole, *others = peers.gather(whole)
            for other in others:
                whole = picks.merge(self.arrays, whole, other, self.count)
        return {result: self.rows.restore(values) for result, values in whole.items()}
