"""HPU graphs for any model: `cache` decides what is replayed, `fitness` what may be, and `replay` does it."""

from lightning_hpu.graphs.cache import GraphCache

__all__ = ["GraphCache"]
