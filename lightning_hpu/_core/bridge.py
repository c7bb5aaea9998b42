"""The vendor's bridge, `habana_frameworks`. No other module of the plugin imports it."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.optim import Optimizer

from lightning_hpu._core.import_hooks import after_import

MODE = "PT_HPU_LAZY_MODE"
BF16_OPS = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"
FP32_OPS = "PT_HPU_AUTOCAST_FP32_OPS_LIST"
TOO_LATE = (
    "The Gaudi bridge reads this once, when it loads, and in eager mode `import torch` already loads it."
    " Set it before Python starts: in the shell, or with `lightning-hpu run`."
)
CHECKED_PARAMETERS = "checked_parameters"
ADDED_ATTRIBUTES = (CHECKED_PARAMETERS, "change_device_placement")  # to modules and parameters, in lazy mode

_PACKAGE = "habana_frameworks.torch"
_lists_at_load: dict[str, str | None] = {}


def is_installed() -> bool:
    return is_loaded() or importlib.util.find_spec("habana_frameworks") is not None


def is_loaded() -> bool:
    return _PACKAGE in sys.modules


def load() -> Any:
    """Import the bridge. That acquires no card."""
    if not is_installed():
        raise MisconfigurationException(
            "The Gaudi bridge (`habana_frameworks`) is not installed. It comes with Intel's Gaudi software, not from"
            " PyPI: use the vendor's container or installer. To work without a card, set LIGHTNING_HPU_EMULATE=1."
        )
    if not is_loaded():
        try:
            importlib.import_module(_PACKAGE)
        except Exception as error:
            raise MisconfigurationException(
                f"The Gaudi bridge is installed but failed to import: {type(error).__name__}: {error}\n"
                "Usually torch was replaced: the bridge needs the torch that came with it. Reinstall both from the"
                " Gaudi software."
            ) from error
    return sys.modules[_PACKAGE]


@cache
def version() -> str:
    """Return the release of the bridge, or nothing if it was not installed as a package."""
    try:
        return importlib.metadata.version("habana-torch-plugin")
    except importlib.metadata.PackageNotFoundError:
        return ""


def when_loaded(action: Callable[[], None]) -> None:
    """Call `action` once the bridge has loaded, whoever loads it. That may be now."""
    after_import(_PACKAGE, action)


def when_parameters_are_wrapped(action: Callable[[type, type], None]) -> None:
    """Give `action` the classes of the lazy bridge's parameters and of their `change_device_placement`."""
    name = f"{_PACKAGE}.core.weight_sharing"
    after_import(
        name, lambda: action(sys.modules[name].HabanaParameterWrapper, sys.modules[name].DevicePlacementChanger)
    )


def owns(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_PACKAGE)


def _note_lists() -> None:
    _lists_at_load.update({name: os.environ.get(name) for name in (BF16_OPS, FP32_OPS)})


when_loaded(_note_lists)


def custom_list(variable: str) -> list[str] | None:
    """The operators of the autocast list that the bridge was given in place of its own."""
    path = _lists_at_load.get(variable)
    return Path(path).read_text(errors="replace").split("\n") if path and os.path.isfile(path) else None


def late_settings() -> list[str]:
    """The variables that have changed since the bridge read them."""
    late = [name for name, value in _lists_at_load.items() if os.environ.get(name) != value]
    if MODE in os.environ and (os.environ[MODE] != "0") != is_lazy():
        late.append(MODE)
    return late


@cache
def _part(name: str) -> Any:
    load()
    return importlib.import_module(f"{_PACKAGE}.{name}")


def hpu() -> Any:
    """The device API, which the bridge also offers as `torch.hpu`."""
    return _part("hpu")


def card_count() -> int:
    return int(hpu().device_count()) if hpu().is_available() else 0


@cache  # the mode is fixed once the bridge has loaded
def is_lazy() -> bool:
    return bool(_part("utils.internal").is_lazy())


def captures_collectives() -> bool:
    """Whether collectives can be part of an HPU graph."""
    return is_lazy() and os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("true", "1")


def is_capturing() -> bool:
    """Whether an HPU graph is being captured."""
    return is_lazy() and bool(hpu().is_current_stream_capturing())


def supports_fp16() -> bool:
    return bool(_part("utils.experimental")._is_fp16_supported())


def may_force_tanh_gelu() -> bool:
    """Whether the bridge computes every GELU in the tanh form, or is a release that cannot be asked."""
    try:
        return bool(load().internal.bridge_config.get_pt_hpu_force_tanh_for_gelu())
    except AttributeError:
        return True


def may_freeze_weights() -> bool:
    """Tell whether the script has asked for the bridge's inference mode, or this is a release that cannot be asked."""
    quantization = sys.modules.get(f"{_PACKAGE}.core.quantization")
    return quantization is not None and vars(quantization).get("_set_env") != 1


def mark_step() -> None:
    """In lazy mode, end the graph gathered so far and launch it."""
    if is_loaded() and is_lazy():
        _part("core").mark_step()


def compilations() -> tuple[int, float]:
    """How many graphs this process has compiled, and the seconds that took."""
    stats = dict(_part("hpu.metrics").metric_global("graph_compilation").stats())
    return int(stats["TotalNumber"]), stats["TotalTime"] / 1e6


def cpu_fallbacks() -> dict[str, int]:
    """How often the bridge has run each operator on the CPU."""
    metric = hpu().metric_global("cpu_fallback")
    return dict(dict(metric.stats())["FallbackOps"]) if metric else {}


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    recompute: bool = True,
) -> Tensor:
    """Attend with the exact softmax. The backward pass works the scores out again, or else they are kept for it."""
    kernel = _part("hpex.kernels").FusedSDPA
    output: Tensor = kernel.apply(query, key, value, mask, dropout, is_causal, scale, "None", recompute)
    return output


def fused_rms_norm() -> Any:
    """An autograd function of the input, the scale and epsilon."""
    return _part("hpex.normalization").FusedRMSNorm


def fused_adamw(parameters: Iterable[Tensor]) -> Optimizer:
    optimizer: Optimizer = _part("hpex.optimizers").FusedAdamW(parameters)
    return optimizer


def fused_clip_norm(parameters: Iterable[Tensor], max_norm: float) -> Any:
    return _part("hpex.normalization").FusedClipNorm(parameters, max_norm)
