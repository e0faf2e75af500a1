"""The weights of a blend and the stages of a curriculum: which source gives each row of a run."""

import math
from fractions import Fraction

import numpy as np

from parts.errors import UserError
from parts.shards import Source


class Mixture:
    """Shares out the rows of a run. How many of the first n rows a source gets is arithmetic, not state."""

    def __init__(self, dataset: dict | str, curriculum: list, sources: list[Source], sizes: list[int]) -> None:
        weights = dataset if isinstance(dataset, dict) else {dataset: 1}
        try:
            stages = [(float(end), dict(weights)) for end, weights in curriculum or [(1, weights)]]
        except (TypeError, ValueError):
            stages = []
        self.ends = ends = [end for end, _ in stages]  # of the stages, as fractions of the run
        if not stages or ends != sorted(set(ends)) or ends[0] <= 0 or ends[-1] != 1:
            raise UserError("curriculum must be a list of (end, {source: weight}), with ends that rise to exactly 1.")
        self.weights = [_whole_weights(weights, sources, sizes) for _, weights in stages]
        by_stage = np.array([[weight / sum(weights) for weight in weights] for weights in self.weights])
        self.shares: list[float] = (np.diff([0, *ends]) @ by_stage).tolist()  # each source's, of the whole run

    def stage(self, step: int, steps: int) -> int:
        return sum(step >= first for first in self._first_steps(steps)) - 1

    def rows_before(self, step: int, steps: int, rows_per_step: int) -> list[int]:
        """How many rows each source has given before `step`, in a run of `steps`."""
        counts, firsts = [0] * len(self.shares), self._first_steps(steps)
        for first, end, weights in zip(firsts, [*firsts[1:], step], self.weights, strict=True):
            rows, whole = max(0, min(step, end) - first) * rows_per_step, sum(weights)
            for i, weight in enumerate(weights):  # each takes its rounded part of what is left, so no count ever falls
                taken = (2 * rows * weight + whole) // (2 * whole) if weight else 0
                counts[i], rows, whole = counts[i] + taken, rows - taken, whole - weight
        return counts

    def state(self) -> list[list]:
        return [self.ends, [list(map(str, weights)) for weights in self.weights]]

    def _first_steps(self, steps: int) -> list[int]:
        return [0, *(round(end * steps) for end in self.ends[:-1])]


def _whole_weights(weights: dict[str, object], sources: list[Source], sizes: list[int]) -> list[int]:
    """The sources' weights as the smallest whole numbers, so that the arithmetic is exact."""
    shares = [Fraction(0)] * len(sources)
    for key, weight in weights.items():
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"the weight of {key} is {weight!r}. Weights are numbers, and not negative.")
        members = [i for i, source in enumerate(sources) if key in (source.name, source.dataset)]
        members = members or [i for i, source in enumerate(sources) if key == source.domain]
        if not members:
            raise UserError(f"there is no source {key}. There are: {', '.join(source.name for source in sources)}")
        total = sum(sizes[i] for i in members)
        for i in members:  # a whole dataset's weight goes to its domains by size
            shares[i] += Fraction(str(weight)) * (Fraction(sizes[i], total) if total else 1)
    if not any(shares):
        raise UserError(f"the weights {weights} are all zero. Give at least one source a weight above zero.")
    whole = math.lcm(*((share / sum(shares)).denominator for share in shares))
    return [int(share / sum(shares) * whole) for share in shares]
