"""Makes `"hpu"` and the strategies' names known to the Trainer."""

from lightning_hpu._core import connector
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
from .strategies.card_hooks import CardHooks


def register() -> None:
    HPUAccelerator.register_accelerators(AcceleratorRegistry)
    for name in strategies.__all__:
        getattr(strategies, name).register_strategies(StrategyRegistry)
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
