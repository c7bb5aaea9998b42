"""HPU graphs for any model.

`cache` decides what is replayed, `library_code`, `replay_safety` and `host_draws` what may be, and `replay` does it.
"""

from lightning_hpu._core.graphs.cache import GraphCache

__all__ = ["GraphCache"]
