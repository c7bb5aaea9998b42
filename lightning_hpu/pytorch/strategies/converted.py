"""The classes that Lightning's own objects take on a card, where our strategy does not derive from Lightning's.

Scripts branch on `isinstance(strategy, FSDPStrategy)`, so these are registered as virtual subclasses. Our public
classes are not, since Lightning would then refuse under them what only its own FSDP cannot do.
"""

from .fsdp import HPUFSDPStrategy
from .model_parallel import HPUModelParallelStrategy


class ConvertedFSDPStrategy(HPUFSDPStrategy):
    """What an object of Lightning's `FSDPStrategy` becomes."""


class ConvertedModelParallelStrategy(HPUModelParallelStrategy):
    """What an object of Lightning's `ModelParallelStrategy` becomes."""
