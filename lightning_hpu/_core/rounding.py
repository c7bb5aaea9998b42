"""Judges whether float32, in which a card holds float64, would spoil a batch's values.

Rounding harms data whose meaning lies in small differences between large values, such as Unix times. So the error is
compared with the spread: down each column, and along each other axis.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

_LARGE = 2.0**20  # below this, float32 is off by 1/32 at most
_FLOAT32 = torch.finfo(torch.float32)
# The share of the spread that the error may take. Two or three values can lie close together by chance.
_TOLERANCES = {2: 3e-2, 3: 3e-3}
_TOLERANCE = 1e-4
_JUDGED_BATCHES, _KEPT_ROWS = 8, 3


class RoundingJudge:
    """It compares a batch with the rows before it, since a batch of one row has no spread.

    Only the first batches with large values are judged, so that chance cannot end a long run.
    """

    def __init__(self) -> None:
        self._earlier: defaultdict[Hashable, list[Tensor]] = defaultdict(list)

    def harm(self, source: Hashable, values: Tensor) -> str | None:
        """Say what rounding would do to these values, if it spoils them. `source` is their place in the batch."""
        values = values.detach()
        least, most = (float(bound) for bound in values.aminmax())
        if _FLOAT32.tiny <= max(-least, most) < _LARGE:
            return None
        # The largest float64 stands for infinity, which it becomes.
        values = torch.atleast_1d(values.where(values.abs() < torch.finfo(torch.float64).max, torch.nan))
        largest = float(values.abs().nan_to_num(0).max())
        if largest > _FLOAT32.max or 0 < largest < _FLOAT32.tiny:
            return f"{largest:g} lies outside its range"
        earlier = self._earlier[source, values.shape[1:]]
        if largest < _LARGE or len(earlier) == _JUDGED_BATCHES:
            return None
        rows = torch.cat([*earlier, values])
        for axis in range(rows.dim()):
            if harm := _harm_along(rows, axis):
                return harm
        earlier.append(values[-_KEPT_ROWS:].clone())
        if len(earlier) == _JUDGED_BATCHES:
            earlier[:] = [torch.empty(0)] * _JUDGED_BATCHES
        return None


def _harm_along(values: Tensor, axis: int) -> str | None:
    """Most lines along the axis must be spoiled, in one column at least. The last axis counts the columns."""
    is_missing = values.isnan()
    spread = values.masked_fill(is_missing, -torch.inf).amax(axis) - values.masked_fill(is_missing, torch.inf).amin(
        axis
    )
    error = (values.float().double() - values).abs().where(values.abs() >= _LARGE, 0).amax(axis)
    is_varied = spread > 1e-14 * values.abs().nan_to_num(0).amax(axis)  # by more than float64's own rounding
    is_spoiled = is_varied & (error > _TOLERANCES.get(values.shape[axis], _TOLERANCE) * spread)
    columns = 1 if axis == values.dim() - 1 else values.shape[-1]
    if not (is_spoiled.reshape(-1, columns).float().mean(0) > 0.5).any():
        return None
    return (
        f"values that lie within {spread[is_spoiled][0]:.3g} of each other would be off by {error[is_spoiled][0]:.3g}"
    )
