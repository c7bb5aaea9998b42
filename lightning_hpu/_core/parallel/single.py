"""One process on one card."""

from lightning_hpu._core.parallel.base import Parallelism


class Single(Parallelism):
    """Has nothing to share and nothing to average."""

    name = "one card"
