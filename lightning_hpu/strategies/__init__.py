"""Thin subclasses of Lightning's strategies."""

from lightning_hpu.strategies.ddp import HPUDDPStrategy, HPUFastDDPStrategy
from lightning_hpu.strategies.deepspeed import HPUDeepSpeedStrategy
from lightning_hpu.strategies.fast_ddp import FastDDPStrategy
from lightning_hpu.strategies.fsdp import HPUFSDPStrategy
from lightning_hpu.strategies.single import SingleHPUStrategy

__all__ = [
    "FastDDPStrategy",
    "HPUDDPStrategy",
    "HPUDeepSpeedStrategy",
    "HPUFSDPStrategy",
    "HPUFastDDPStrategy",
    "SingleHPUStrategy",
]
