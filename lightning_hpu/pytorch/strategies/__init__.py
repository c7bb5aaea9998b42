"""Thin subclasses of Lightning's strategies."""

from .ddp import HPUDDPStrategy
from .deepspeed import HPUDeepSpeedStrategy
from .fast_ddp import FastDDPStrategy, HPUFastDDPStrategy
from .fsdp import HPUFSDPStrategy
from .model_parallel import HPUModelParallelStrategy
from .parallel import HPUParallelStrategy
from .single import SingleHPUStrategy

__all__ = [
    "FastDDPStrategy",
    "HPUDDPStrategy",
    "HPUDeepSpeedStrategy",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "HPUModelParallelStrategy",
    "HPUParallelStrategy",
    "SingleHPUStrategy",
]
