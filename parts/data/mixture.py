"""Which source each training row comes from: weights, and the stages of a curriculum."""

import math
from fractions import Fraction

import numpy as np

from parts.data.shards import Source
from parts.errors import UserError


class Mixture:
    """Shares out the rows of a run. How many of the first n rows a source gets is arithmetic, not state."""

    def __init__(
        self,
        sources: list[Source],
        sizes: list[int],
        dataset: dict | str,
        curriculum: list,
        rows_per_step: int,
        total_steps: int,
    ) -> None:
        self.sources, self.sizes = sources, sizes
        weights = dataset if isinstance(dataset, dict) else {dataset: 1}
        try:
            stages = [(float(end), dict(weights)) for end, weights in curriculum or [(1, weights)]]
        except (TypeError, ValueError):
            stages = []
        self.ends = [end for end, _ in stages]
        if not stages or self.ends != sorted(set(self.ends)) or self.ends[0] <= 0 or self.ends[-1] != 1:
            raise UserError("curriculum must be a list of (end, {source: weight}), with ends that rise to exactly 1.")
        self.shares = [self._shares(weights) for _, weights in stages]
        self.first_steps = [0, *(round(end * total_steps) for end in self.ends[:-1])]
        self.rows_per_step = rows_per_step

    def _shares(self, weights: dict[str, object]) -> list[int]:
        """The sources' weights as the smallest whole numbers, so that the arithmetic is exact."""
        shares = [Fraction(0)] * len(self.sources)
        for key, weight in weights.items():
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise UserError(f"the weight of {key} is {weight!r}. Weights are numbers, and not negative.")
            members = [i for i, s in enumerate(self.sources) if key in (s.name, s.dataset)]
            members = members or [i for i, s in enumerate(self.sources) if key == s.domain]
            if not members:
                raise UserError(f"there is no source {key}. There are: {', '.join(s.name for s in self.sources)}")
            total = sum(self.sizes[i] for i in members)
            for i in members:  # a whole dataset's weight goes to its domains by size
                shares[i] += Fraction(str(weight)) * (Fraction(self.sizes[i], total) if total else 1)
        if not any(shares):
            raise UserError(f"the weights {weights} are all zero. Give at least one source a weight above zero.")
        whole = math.lcm(*((share / sum(shares)).denominator for share in shares))
        return [int(share / sum(shares) * whole) for share in shares]

    def stage(self, step: int) -> int:
        return sum(step >= first for first in self.first_steps) - 1

    def rows_before(self, step: int) -> list[int]:
        """How many rows each source has given before `step`."""
        counts = [0] * len(self.sources)
        for first, end, shares in zip(self.first_steps, [*self.first_steps[1:], step], self.shares, strict=True):
            rows, whole = max(0, min(step, end) - first) * self.rows_per_step, sum(shares)
            for i, share in enumerate(shares):  # each takes its rounded part of what is left, so no count ever falls
                taken = (2 * rows * share + whole) // (2 * whole) if share else 0
                counts[i], rows, whole = counts[i] + taken, rows - taken, whole - share
        return counts

    def overall_shares(self) -> list[float]:
        lengths = np.diff([0, *self.ends])
        return (lengths @ np.array([[share / sum(shares) for share in shares] for shares in self.shares])).tolist()
