"""Makes `"hpu"` and the strategies' names known to the Trainer."""

from lightning_hpu._core import connector, stock_internals, stock_strategies
from lightning_hpu.diagnostics import monitor_internals

from . import strategies
from ._internals import patches
from ._lightning import (
    PACKAGE,
    AcceleratorConnector,
    AcceleratorRegistry,
    HPUCheckpointIO,
    OpenMPIEnvironment,
    StrategyRegistry,
    choose_environment,
    pl,
)
from .accelerator import HPUAccelerator
from .plugins import HPUDeepSpeedPrecisionPlugin, HPUPrecisionPlugin
from .strategies import converted
from .strategies.card_hooks import CardHooks

# Lightning's class, the class that its objects become on a card, and where they keep their arguments.
_COUNTERPARTS = [
    (pl.strategies.SingleDeviceStrategy, strategies.SingleHPUStrategy, stock_internals.SINGLE_DEVICE),
    (pl.strategies.DDPStrategy, strategies.HPUDDPStrategy, stock_internals.DDP),
    (pl.strategies.FSDPStrategy, converted.ConvertedFSDPStrategy, stock_internals.FSDP),
    (pl.strategies.ModelParallelStrategy, converted.ConvertedModelParallelStrategy, stock_internals.MODEL_PARALLEL),
    (pl.strategies.DeepSpeedStrategy, strategies.HPUDeepSpeedStrategy, stock_internals.DEEPSPEED),
]


def register() -> None:
    HPUAccelerator.register_accelerators(AcceleratorRegistry)
    for name in strategies.__all__:
        getattr(strategies, name).register_strategies(StrategyRegistry)
    for row in _COUNTERPARTS:
        stock_strategies.add(*row)
    adapter = connector.Adapter(
        package=PACKAGE,
        connector=AcceleratorConnector,
        registry=StrategyRegistry,
        accelerator=HPUAccelerator,
        hpu_strategy=CardHooks,
        single_strategy=strategies.SingleHPUStrategy,
        precision=HPUPrecisionPlugin,
        choose_environment=choose_environment,
        precision_flag="_precision_flag",
        plugin_flag="_precision_plugin_flag",
        shared=(HPUCheckpointIO, OpenMPIEnvironment),
    )
    connector.install(adapter)
    patches.install()
    monitor_internals.install(pl.callbacks.throughput_monitor, (HPUPrecisionPlugin, HPUDeepSpeedPrecisionPlugin))
