"""Makes `"hpu"` and the strategies' names known to Fabric."""

from lightning_hpu._core import bridge, connector

from . import _internals, _loaders, strategies
from ._lightning import (
    ACCELERATOR_REGISTRY,
    PACKAGE,
    STRATEGY_REGISTRY,
    Connector,
    HPUAccelerator,
    HPUCheckpointIO,
    OpenMPIEnvironment,
    choose_environment,
)
from .plugins import HPUPrecision
from .strategies.card_hooks import CardHooks


def register() -> None:
    HPUAccelerator.register_accelerators(ACCELERATOR_REGISTRY)
    for name in strategies.__all__:
        connector.register(STRATEGY_REGISTRY, getattr(strategies, name))
    adapter = connector.Adapter(
        package=PACKAGE,
        connector=Connector,
        registry=STRATEGY_REGISTRY,
        accelerator=HPUAccelerator,
        hpu_strategy=CardHooks,
        single_strategy=strategies.SingleHPUStrategy,
        precision=HPUPrecision,
        choose_environment=choose_environment,
        precision_flag="_precision_input",
        plugin_flag="_precision_instance",
        shared=(HPUAccelerator, HPUCheckpointIO, OpenMPIEnvironment),
    )
    connector.install(adapter)
    _loaders.install()
    bridge.when_loaded(_internals.repair_attribute_lookup)
