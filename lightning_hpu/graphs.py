"""HPU graphs for any model."""

from lightning_hpu._core.graphs import GraphCache

__all__ = ["GraphCache"]
__path__: list[str] = []  # for the former submodules, which `_moved_modules` finds
