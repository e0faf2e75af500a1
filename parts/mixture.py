"""The weights of a blend and the stages of a curriculum: which source gives each row of a run."""

import math
from fractions import Fraction

import numpy as np

from parts.errors import UserError
from parts.shards import Source


class Mixture:
    """Divides the rows of a run among the sources. The counts are computed from the step, so they need no state."""

    def __init__(self, dataset: dict | str, curriculum: list, sources: list[Source], sizes: list[int]) -> None:
        # A run without a curriculum has one stage, with the weights of `dataset`.
        if not curriculum:
            dataset_weights = dataset if isinstance(dataset, dict) else {dataset: 1}
            curriculum = [(1, dataset_weights)]
        try:
            stages = [(float(end), dict(weights)) for end, weights in curriculum]
        except (TypeError, ValueError):
            stages = []
        ends = [end for end, _ in stages]
        if not stages or ends != sorted(set(ends)) or ends[0] <= 0 or ends[-1] != 1:
            raise UserError("curriculum must be a list of (end, {source: weight}), with ends that rise to exactly 1.")
        self.ends = ends  # Each stage ends at this fraction of the run.
        self.weights = [_integer_weights(weights, sources, sizes) for _, weights in stages]  # (stages, sources)

        # A source's share of the whole run is its share of each stage, weighted by the length of that stage.
        stage_shares = np.array([[weight / sum(weights) for weight in weights] for weights in self.weights])
        stage_lengths = np.diff([0, *ends])
        self.shares: list[float] = (stage_lengths @ stage_shares).tolist()  # (sources,)

    def stage(self, step: int, steps: int) -> int:
        """The index of the stage that `step` is in, in a run of `steps`."""
        return sum(step >= first for first in self._first_steps(steps)) - 1

    def rows_before(self, step: int, steps: int, rows_per_step: int) -> list[int]:
        """How many rows each source has given before `step`, in a run of `steps`."""
        counts = [0] * len(self.shares)
        first_steps = self._first_steps(steps)
        end_steps = [*first_steps[1:], step]
        for first, end, weights in zip(first_steps, end_steps, self.weights, strict=True):
            rows_left = max(0, min(step, end) - first) * rows_per_step
            weight_left = sum(weights)
            # Each source takes its rounded share of the rows that are left, so no count falls as `step` grows.
            for i, weight in enumerate(weights):
                if weight == 0:
                    continue
                # This rounds rows_left * weight / weight_left to the nearest integer, without floats.
                taken = (2 * rows_left * weight + weight_left) // (2 * weight_left)
                counts[i] += taken
                rows_left -= taken
                weight_left -= weight
        return counts

    def state(self) -> list[list]:
        return [self.ends, [list(map(str, weights)) for weights in self.weights]]

    def _first_steps(self, steps: int) -> list[int]:
        return [0, *(round(end * steps) for end in self.ends[:-1])]


def _integer_weights(weights: dict[str, object], sources: list[Source], sizes: list[int]) -> list[int]:
    """Each source's weight, scaled to the smallest integers with the same ratios, so that the arithmetic is exact."""
    shares = [Fraction(0)] * len(sources)
    for key, weight in weights.items():
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"the weight of {key} is {weight!r}. Weights are numbers, and not negative.")

        # A key names a source or a whole dataset, or else a domain.
        members = [i for i, source in enumerate(sources) if key in (source.name, source.dataset)]
        if not members:
            members = [i for i, source in enumerate(sources) if key == source.domain]
        if not members:
            raise UserError(f"there is no source {key}. There are: {', '.join(source.name for source in sources)}")

        # A whole dataset's weight is divided among its domains by their sizes.
        total_size = sum(sizes[i] for i in members)
        for i in members:
            size_share = Fraction(sizes[i], total_size) if total_size else Fraction(1)
            shares[i] += Fraction(str(weight)) * size_share

    if not any(shares):
        raise UserError(f"the weights {weights} are all zero. Give at least one source a weight above zero.")
    total = sum(shares)
    normalized = [share / total for share in shares]
    denominator = math.lcm(*(share.denominator for share in normalized))
    return [int(share * denominator) for share in normalized]
