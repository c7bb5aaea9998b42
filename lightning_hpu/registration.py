"""Registers the accelerator and the strategies. The only module that changes Lightning itself.

Registering is not enough: the connector refuses `"hpu"` with `strategy="auto"`, builds CUDA autocast, and never
picks a registered accelerator for `"auto"`. Each wrapper below acts for the HPU and defers to Lightning otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.core import saving
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import Tensor

from lightning_hpu import accelerator, strategies
from lightning_hpu._core import kernels
from lightning_hpu.accelerator import HPUAccelerator
from lightning_hpu.precision import HPUPrecisionPlugin
from lightning_hpu.strategies import SingleHPUStrategy
from lightning_hpu.strategies.base import HPUStrategy
from lightning_hpu.strategies.cluster import OpenMPIEnvironment


def register() -> None:
    HPUAccelerator.register_accelerators(AcceleratorRegistry)
    for name in strategies.__all__:
        getattr(strategies, name).register_strategies(StrategyRegistry)
    for wrapper in (
        _check_config_and_set_final_flags,
        _set_parallel_devices_and_init_accelerator,
        _choose_and_init_cluster_environment,
        _choose_strategy,
        _init_strategy,
        _check_and_init_precision,
    ):
        _wrap(wrapper)


def adapt_to_bridge() -> None:
    """What can be done only once the bridge has loaded. It holds inside and outside a Trainer."""
    kernels.install()
    saving._default_map_location = functools.partial(_map_location, saving._default_map_location)


def _map_location(stock: Callable[..., Any], stored: Any, location: Any) -> Any:
    """For `load_from_checkpoint`. In lazy mode `torch.load` passes tensors, not storages, and takes no None back."""
    return stored if isinstance(stored, Tensor) else stock(stored, location)


def _wrap(wrapper: Callable[..., Any]) -> None:
    stock = getattr(_AcceleratorConnector, wrapper.__name__)

    @functools.wraps(stock)
    def method(connector: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(connector, functools.partial(stock, connector, *args, **kwargs))

    setattr(_AcceleratorConnector, wrapper.__name__, method)


def _wants_hpu(connector: Any) -> bool:
    return bool(connector._accelerator_flag == "hpu" or isinstance(connector._accelerator_flag, HPUAccelerator))


def _check_config_and_set_final_flags(connector: Any, stock: Callable[[], None]) -> None:
    stock()
    strategy = connector._strategy_flag
    is_for_hpu = strategy.startswith("hpu_") if isinstance(strategy, str) else isinstance(strategy, HPUStrategy)
    if connector._accelerator_flag == "auto" and (is_for_hpu or accelerator.host_has_card()):
        connector._accelerator_flag = "hpu"
    if _wants_hpu(connector) and isinstance(strategy, str) and f"hpu_{strategy}" in StrategyRegistry:
        connector._strategy_flag = f"hpu_{strategy}"  # "ddp" means "hpu_ddp" on a card
    if is_for_hpu and not _wants_hpu(connector):
        raise MisconfigurationException(
            f"The strategy {_name(strategy)} runs on Gaudi, but the accelerator is {connector._accelerator_flag!r}."
            ' Pass `accelerator="hpu"`, or another strategy: "fast_ddp" is fast DDP for CPU and CUDA.'
        )


def _set_parallel_devices_and_init_accelerator(connector: Any, stock: Callable[[], None]) -> None:
    if not _wants_hpu(connector):
        return stock()
    accelerator.require_card()
    strategy = connector._strategy_flag
    is_single = strategy == "hpu_single" or isinstance(strategy, SingleHPUStrategy)
    if connector._devices_flag == "auto" and (is_single or _IS_INTERACTIVE):
        connector._devices_flag = 1
    stock()
    devices = connector._devices_flag
    connector.accelerator._modules = devices if isinstance(devices, list) else None
    if is_single and len(connector._parallel_devices) * connector._num_nodes_flag > 1:
        raise MisconfigurationException('"hpu_single" drives one card. For several, use `strategy="hpu_fast_ddp"`.')


def _choose_and_init_cluster_environment(connector: Any, stock: Callable[[], Any]) -> Any:
    environment = stock()
    is_default = connector._cluster_environment_flag is None and type(environment) is LightningEnvironment
    return OpenMPIEnvironment() if _wants_hpu(connector) and is_default and OpenMPIEnvironment.detect() else environment


def _choose_strategy(connector: Any, stock: Callable[[], Any]) -> Any:
    if not _wants_hpu(connector):
        return stock()
    return "hpu_fast_ddp" if len(connector._parallel_devices) * connector._num_nodes_flag > 1 else "hpu_single"


def _init_strategy(connector: Any, stock: Callable[[], None]) -> None:
    if not _wants_hpu(connector):
        return stock()
    asked = connector._strategy_flag
    stock()
    if not isinstance(connector.strategy, HPUStrategy):
        names = sorted(name for name in StrategyRegistry if name.startswith("hpu_"))
        raise MisconfigurationException(f"The strategy {_name(asked)} cannot drive an HPU. Choose one of {names}.")
    connector.strategy._check_switches()


def _check_and_init_precision(connector: Any, stock: Callable[[], Any]) -> Any:
    if not _wants_hpu(connector):
        return stock()
    plugin, kind = connector._precision_plugin_flag, connector.strategy._precision_class
    if plugin is None:
        return kind(connector._precision_flag)
    if type(plugin) is HPUPrecisionPlugin and kind is not HPUPrecisionPlugin:
        return kind(plugin.precision)
    if not isinstance(plugin, kind):
        what = "would cast for another device" if isinstance(plugin, MixedPrecision) else "does not know the card"
        what = "is for another strategy" if isinstance(plugin, HPUPrecisionPlugin) else what
        raise MisconfigurationException(
            f"{type(plugin).__name__} {what}. Pass `precision=...` alone, or subclass {kind.__name__}."
        )
    return plugin


def _name(strategy: Any) -> str:
    return repr(strategy) if isinstance(strategy, str) else type(strategy).__name__
