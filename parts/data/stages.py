"""Reading the weights of a blend, and the stages of a curriculum."""

import math
from fractions import Fraction

from parts.data.shards import Source
from parts.errors import UserError


def read_stages(
    dataset: dict | str, curriculum: list, sources: list[Source], sizes: list[int]
) -> tuple[list[float], list[list[int]]]:
    """Where each stage ends, as a fraction of the run, and the sources' shares in it."""
    weights = dataset if isinstance(dataset, dict) else {dataset: 1}
    try:
        stages = [(float(end), dict(weights)) for end, weights in curriculum or [(1, weights)]]
    except (TypeError, ValueError):
        stages = []
    ends = [end for end, _ in stages]
    if not stages or ends != sorted(set(ends)) or ends[0] <= 0 or ends[-1] != 1:
        raise UserError("curriculum must be a list of (end, {source: weight}), with ends that rise to exactly 1.")
    return ends, [_shares(weights, sources, sizes) for _, weights in stages]


def _shares(weights: dict[str, object], sources: list[Source], sizes: list[int]) -> list[int]:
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
