"""lightning-habana's names and module paths, so that its scripts run with `lightning_hpu` in their imports."""

import sys
from types import ModuleType
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.strategies import StrategyRegistry

from lightning_hpu.accelerator import HPUAccelerator
from lightning_hpu.checkpoint import HPUCheckpointIO
from lightning_hpu.precision import HPUPrecisionPlugin
from lightning_hpu.profiler import HPUProfiler
from lightning_hpu.strategies import HPUDDPStrategy, HPUDeepSpeedStrategy, HPUFSDPStrategy, SingleHPUStrategy
from lightning_hpu.strategies.sharded_precision import HPUDeepSpeedPrecisionPlugin, HPUFSDPPrecision

__all__ = [
    "HPUAccelerator",
    "HPUCheckpointIO",
    "HPUDDPStrategy",
    "HPUDataModule",
    "HPUDeepSpeedPrecisionPlugin",
    "HPUDeepSpeedStrategy",
    "HPUFSDPPrecision",
    "HPUFSDPStrategy",
    "HPUParallelStrategy",
    "HPUPrecisionPlugin",
    "HPUProfiler",
    "SingleHPUStrategy",
]


class HPUParallelStrategy(HPUDDPStrategy):
    """The older name of `HPUDDPStrategy`."""

    strategy_name = "hpu_parallel"


class HPUDataModule(LightningDataModule):
    """Not offered yet. The name imports, so that a script that does not use it runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "HPUDataModule, with Habana's media loader, is not offered yet. Give the Trainer a DataLoader, or a"
            " `lightning_hpu.data.StaticLoader`, over torchvision's ImageFolder."
        )


_MODULES: dict[str, tuple[type, ...]] = {
    "accelerator": (HPUAccelerator,),
    "datamodule.datamodule": (HPUDataModule,),
    "plugins.deepspeed_precision": (HPUDeepSpeedPrecisionPlugin, HPUPrecisionPlugin),
    "plugins.fsdp_precision": (HPUFSDPPrecision, HPUPrecisionPlugin),
    "plugins.io_plugin": (HPUCheckpointIO,),
    "plugins.precision": (HPUPrecisionPlugin,),
    "profiler.profiler": (HPUProfiler,),
    "strategies.ddp": (HPUDDPStrategy,),
    "strategies.deepspeed": (HPUDeepSpeedStrategy,),
    "strategies.fsdp": (HPUFSDPStrategy,),
    "strategies.parallel": (HPUParallelStrategy,),
    "strategies.single": (SingleHPUStrategy,),
}


def _offer(path: str, classes: tuple[type, ...]) -> None:
    """Make the classes importable from the module at `path`, and from each package above it."""
    parent = sys.modules[__name__]
    for part in path.split("."):
        name = f"{parent.__name__}.{part}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({kind.__name__: kind for kind in classes})
        setattr(parent, part, module)
        parent = module


for _path, _classes in _MODULES.items():
    _offer(_path, _classes)
StrategyRegistry.register("hpu_parallel", HPUParallelStrategy, description="DDP on Gaudi", override=True)
