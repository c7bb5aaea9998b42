"""Thin subclasses of Fabric's strategies."""

from .ddp import HPUDDPStrategy
from .fast_ddp import HPUFastDDPStrategy
from .fsdp import HPUFSDPStrategy
from .model_parallel import HPUModelParallelStrategy
from .parallel import HPUParallelStrategy
from .single import SingleHPUStrategy

__all__ = [
    "HPUDDPStrategy",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "HPUModelParallelStrategy",
    "HPUParallelStrategy",
    "SingleHPUStrategy",
]
