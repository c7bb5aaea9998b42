"""Greedy, sampling and beam search in fixed shapes. It knows no model.

All that changes from token to token lives in tensors that are updated in place, so each step can be replayed.
"""

from .cache import KeyValueCache, cache_argument, keys_and_values
from .search import Answer, Search, make_search
from .settings import Settings
from .steps import SpeedUp, Step, cuda_graph, steps_between_checks

__all__ = [
    "Answer",
    "KeyValueCache",
    "Search",
    "Settings",
    "SpeedUp",
    "Step",
    "cache_argument",
    "cuda_graph",
    "keys_and_values",
    "make_search",
    "steps_between_checks",
]
