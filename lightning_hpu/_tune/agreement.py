"""Decides whether two runs of a script have the same losses, apart from rounding and random numbers."""

import math
from collections.abc import Sequence

Losses = Sequence[Sequence[float]]  # those of each step

_ROUNDING = {"32-true": 1e-3, "fp8": 5e-2}  # as a share of the losses
_ROUNDING_IN_16_BITS = 1e-2
# Training magnifies every rounding error, so only the first steps are held to that share.
_FIRST_STEPS, _LATER_FACTOR = 12, 10
_NOISE_FACTOR = 3


def agree(losses: Losses, reference: Losses, precision: str, disturbed: Losses | None = None) -> bool:
    """Compare with the reference. `disturbed` is a second run of it, whose distance widens the tolerance."""
    share = _ROUNDING.get(precision, _ROUNDING_IN_16_BITS)
    for steps, allowed in ((_FIRST_STEPS, share), (len(reference), share * _LATER_FACTOR)):
        noise = 0.0 if disturbed is None else distance(disturbed[:steps], reference[:steps])
        limit = allowed + (_NOISE_FACTOR * noise if math.isfinite(noise) else 0)
        if not distance(losses[:steps], reference[:steps]) <= limit:
            return False
    return True


def distance(losses: Losses, reference: Losses) -> float:
    """Return the root mean square of the differences, as a share of that of the reference."""
    if list(map(len, losses)) != list(map(len, reference)):
        return math.inf
    ours, theirs = ([loss for step in run for loss in step] for run in (losses, reference))
    difference, size = math.dist(ours, theirs), math.hypot(*theirs)
    return difference / size if size else math.inf if difference else 0.0
