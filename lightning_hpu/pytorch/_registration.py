"""Makes `"hpu"` and the strategies' names known to the Trainer."""

from lightning_hpu._core import bridge, connector, hub_kernels, lazy_modules

from . import strategies
from ._internals import patches
from ._lightning import PACKAGE, AcceleratorConnector, AcceleratorRegistry, StrategyRegistry
from .accelerator import HPUAccelerator
from .plugins import HPUPrecisionPlugin
from .plugins.environments import choose_environment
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
    )
    connector.install(adapter)
    patches.install()
    hub_kernels.install()
    bridge.when_loaded(lazy_modules.install)
