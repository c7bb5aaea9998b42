"""Teaches Lightning's connectors about the card. The Trainer's and Fabric's name their methods alike.

Registering is not enough: a connector refuses `"hpu"` with `strategy="auto"`, builds CUDA autocast, and never picks
a registered accelerator for `"auto"`. Each wrapper below acts for the HPU, and defers to Lightning otherwise.
"""

import difflib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.imports import _IS_INTERACTIVE

from lightning_hpu._core import cards, stock_strategies
from lightning_hpu._core.precision import around_fp8

_ADAPTERS = [f"lightning_hpu.{name}" for name in ("pytorch", "fabric", "pytorch_lightning", "lightning_fabric")]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What differs between the Trainer and Fabric, and between the two copies of Lightning."""

    package: str
    connector: type
    registry: Any  # of strategies
    accelerator: type
    hpu_strategy: type  # the base of all that drive a card
    single_strategy: type
    precision: type[Any]  # the plain plugin, which a strategy may swap for its own
    choose_environment: Callable[[Any], Any]  # takes Lightning's choice
    precision_flag: str  # the connector's attribute for `precision=...`
    plugin_flag: str  # the connector's attribute for a precision plugin
    shared: tuple[type, ...] = ()  # the classes that both adapters of one copy take


def install(adapter: Adapter) -> None:
    for wrapper in (
        _check_config_and_set_final_flags,
        _set_parallel_devices_and_init_accelerator,
        _choose_and_init_cluster_environment,
        _choose_strategy,
        _init_strategy,
        _check_and_init_precision,
    ):
        _wrap(adapter, wrapper)


def is_interactive() -> bool:
    return bool(_IS_INTERACTIVE)


def register(registry: Any, strategy: Any) -> None:
    """Register a strategy under its own name, and under those of its own `variants`, which no subclass inherits."""
    for name, arguments in {strategy.strategy_name: {}, **vars(strategy).get("variants", {})}.items():
        registry.register(name, strategy, description=strategy.__doc__, override=True, **arguments)


def refuse_other_adapters(objects: Iterable[Any], package: str, shared: tuple[type, ...] = ()) -> None:
    """Refuse objects that were made for another adapter. Lightning would too, without saying what to import."""
    for given in objects:
        kind = next((kind for kind in type(given).__mro__ if _home(kind) in _ADAPTERS), None)
        if kind is not None and _home(kind) != package and not isinstance(given, shared):
            module = f"{package}.callbacks" if ".callbacks." in kind.__module__ else package
            raise MisconfigurationException(
                f"This {kind.__name__} comes from `{_home(kind)}`, which serves another Trainer or Fabric than the one"
                f" in use. Import it, or its counterpart, from `{module}`."
            )


def _home(kind: type) -> str:
    return ".".join(kind.__module__.split(".")[:2])


def _wrap(adapter: Adapter, wrapper: Callable[..., Any]) -> None:
    stock = getattr(adapter.connector, wrapper.__name__)

    @functools.wraps(stock)
    def method(connector: Any, **arguments: Any) -> Any:
        return wrapper(adapter, connector, functools.partial(stock, connector, **arguments), **arguments)

    setattr(adapter.connector, wrapper.__name__, method)


def _check_config_and_set_final_flags(
    adapter: Adapter, connector: Any, stock: Callable[..., None], **given: Any
) -> None:
    plugins = given["plugins"] if isinstance(given["plugins"], list | tuple) else [given["plugins"]]
    refuse_other_adapters([given["strategy"], given["accelerator"], *plugins], adapter.package, adapter.shared)
    accelerator = given["accelerator"]
    if accelerator in ("hpu", "auto") or isinstance(accelerator, adapter.accelerator):
        _check_strategy(adapter, given["strategy"], is_automatic=accelerator == "auto")
    stock(precision=around_fp8(given["precision"]))  # Lightning refuses a name that it does not know
    if given["precision"] == "fp8":
        setattr(connector, adapter.precision_flag, "fp8")
    strategy = connector._strategy_flag
    named = set(stock_strategies.named_devices(strategy).values())
    is_for_hpu = _is_a(adapter, strategy, adapter.hpu_strategy)
    if connector._accelerator_flag == "auto" and (
        is_for_hpu or named == {"hpu"} or (not named and cards.host_has_card())
    ):
        connector._accelerator_flag = "hpu"
    if _wants_hpu(adapter, connector):
        if isinstance(strategy, str) and f"hpu_{strategy}" in adapter.registry:
            connector._strategy_flag = f"hpu_{strategy}"  # "ddp" means "hpu_ddp" on a card
    elif is_for_hpu:
        has_own_fast_ddp = not _is_a(adapter, "fast_ddp", adapter.hpu_strategy)
        raise MisconfigurationException(
            f"The strategy {_name(strategy)} runs on Gaudi, but the accelerator is {connector._accelerator_flag!r}."
            f' Pass `accelerator="hpu"`, or another strategy, such as "{"fast_ddp" if has_own_fast_ddp else "ddp"}".'
        )


def _check_strategy(adapter: Adapter, strategy: Any, *, is_automatic: bool) -> None:
    """Refuse an unknown name, or an object that names another device, where Lightning would not name the remedy."""
    if is_automatic and not cards.host_has_card():
        return
    if isinstance(strategy, str) and (name := strategy.lower()) != "auto" and name not in adapter.registry:
        ours = [known for known in adapter.registry if known.startswith("hpu_")]
        close = difflib.get_close_matches(f"hpu_{name.removeprefix('hpu_')}", ours, n=1, cutoff=0.8)
        meant = close[0] if close else stock_strategies.closest_name(name)
        raise ValueError(f'There is no strategy {strategy!r}. Use `strategy="{meant}"`.')
    for argument, device in stock_strategies.named_devices(strategy).items():
        is_usable = is_automatic and (device != "cuda" or torch.cuda.is_available())
        if device != "hpu" and not is_usable:
            cure = 'Pass `device="hpu"`' if argument == "device" else "Leave that argument out"
            raise MisconfigurationException(
                f"{_name(strategy)}'s `{argument}` names the {device} device. {cure} to run on a card."
            )


def _set_parallel_devices_and_init_accelerator(adapter: Adapter, connector: Any, stock: Callable[[], None]) -> None:
    if not _wants_hpu(adapter, connector):
        stock()
        return
    cards.require_card()
    cards.keep_recipes()  # a script may use the card before its run starts
    if stock_strategies.is_convertible(connector._strategy_flag):
        stock_strategies.convert(connector._strategy_flag)
    _require_hpu_strategy(adapter, connector._strategy_flag)
    is_single = _is_a(adapter, connector._strategy_flag, adapter.single_strategy)
    if connector._devices_flag == "auto" and (is_single or _IS_INTERACTIVE):
        connector._devices_flag = 1
    stock()
    if is_single and _world_size(connector) > 1:
        raise MisconfigurationException('"hpu_single" drives one card. For several, use `strategy="hpu_fast_ddp"`.')


def _choose_and_init_cluster_environment(adapter: Adapter, connector: Any, stock: Callable[[], Any]) -> Any:
    if _wants_hpu(adapter, connector) and connector._cluster_environment_flag is None:
        return adapter.choose_environment(stock())
    return stock()


def _choose_strategy(adapter: Adapter, connector: Any, stock: Callable[[], Any]) -> Any:
    if not _wants_hpu(adapter, connector):
        return stock()
    return "hpu_fast_ddp" if _world_size(connector) > 1 else "hpu_single"


def _init_strategy(adapter: Adapter, connector: Any, stock: Callable[[], None]) -> None:
    stock()
    if _wants_hpu(adapter, connector):
        strategy, devices = connector.strategy, connector._devices_flag
        _require_hpu_strategy(adapter, strategy)  # again, since a registered name can stand for a function
        strategy.check_switches()
        strategy.use_modules(devices if isinstance(devices, list) else None)


def _check_and_init_precision(adapter: Adapter, connector: Any, stock: Callable[[], Any]) -> Any:
    plugin = getattr(connector, adapter.plugin_flag)
    if not _wants_hpu(adapter, connector):
        if "fp8" in (getattr(connector, adapter.precision_flag), getattr(plugin, "precision", None)):
            raise MisconfigurationException(
                '`precision="fp8"` runs on Gaudi 2 and later cards only. Pass `accelerator="hpu"`, or use `bf16-mixed`.'
            )
        return stock()
    needed = connector.strategy.precision_class
    if plugin is None:
        return needed(getattr(connector, adapter.precision_flag))
    if isinstance(plugin, needed):
        return plugin
    if type(plugin) is adapter.precision:
        return needed(plugin.precision, keep_wide=plugin.keep_wide)
    if isinstance(plugin, adapter.precision):
        fault = "is for another strategy"
    elif "mixed" in plugin.precision:
        fault = "would cast for another device"
    else:
        fault = "does not know the card"
    raise MisconfigurationException(
        f"{type(plugin).__name__} {fault}. Pass `precision=...` alone, or subclass {needed.__name__}."
    )


def _wants_hpu(adapter: Adapter, connector: Any) -> bool:
    return bool(connector._accelerator_flag == "hpu" or isinstance(connector._accelerator_flag, adapter.accelerator))


def _world_size(connector: Any) -> int:
    return int(len(connector._parallel_devices) * connector._num_nodes_flag)


def _class_of(adapter: Adapter, strategy: Any) -> type | None:
    """Return the strategy's class, or None for `"auto"` and for a name that stands for a function."""
    if not isinstance(strategy, str):
        return type(strategy)
    registered = adapter.registry[strategy]["strategy"] if strategy in adapter.registry else None
    return registered if isinstance(registered, type) else None


def _is_a(adapter: Adapter, strategy: Any, base: type) -> bool:
    kind = _class_of(adapter, strategy)
    return kind is not None and issubclass(kind, base)


def _require_hpu_strategy(adapter: Adapter, strategy: Any) -> None:
    if (kind := _class_of(adapter, strategy)) and not issubclass(kind, adapter.hpu_strategy):
        raise MisconfigurationException(
            f"The strategy {_name(strategy)} cannot drive an HPU. {stock_strategies.remedy(kind)}"
        )


def _name(strategy: Any) -> str:
    return repr(strategy) if isinstance(strategy, str) else type(strategy).__name__
